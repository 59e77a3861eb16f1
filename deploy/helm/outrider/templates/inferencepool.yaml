{{- if .Values.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "outrider.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "outrider.selectorLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ .Values.containerPort }}
  {{- with .Values.inferencePool.endpointPicker }}
  endpointPickerRef:
    name: {{ required "inferencePool.endpointPicker.name must name the endpoint picker's Service" .name | quote }}
    port:
      number: {{ .port }}
    failureMode: {{ .failureMode }}
  {{- end }}
{{- end }}
