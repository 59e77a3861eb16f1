{{- with include "outrider.secretData" . | trim }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "outrider.metadata" $ | nindent 2 }}
type: Opaque
data:
  {{- . | nindent 2 }}
{{- end }}
