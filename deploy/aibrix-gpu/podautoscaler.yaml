# Half of the 64 replies that one batch holds.
- op: replace
  path: /spec/metricsSources/0/targetValue
  value: "32"
