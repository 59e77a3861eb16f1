# Scales up at half of --max-running-requests, which is 64 by default.
- op: replace
  path: /spec/metricsSources/0/targetValue
  value: "32"
