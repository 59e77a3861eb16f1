{{- define "outrider.fullname" -}}
{{- $usual := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $usual | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "outrider.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "outrider.labels" -}}
{{ include "outrider.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "outrider.metadata" -}}
name: {{ include "outrider.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "outrider.labels" . | nindent 2 }}
{{- end }}

{{/* The claim that holds the cache, or nothing. */}}
{{- define "outrider.cacheClaim" -}}
{{- .Values.cache.existingClaim | default (ternary (include "outrider.fullname" .) "" .Values.cache.persistent) -}}
{{- end }}

{{/* A ReadWriteOnce volume attaches to one node, and a pod on any other would never start. */}}
{{- define "outrider.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- if and (include "outrider.cacheClaim" .) (eq .Values.cache.accessMode "ReadWriteOnce") -}}
  {{- $selector := dict "matchLabels" (include "outrider.selectorLabels" . | fromYaml) -}}
  {{- $together := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector -}}
  {{- $pods := $affinity.podAffinity | default dict -}}
  {{- $key := "requiredDuringSchedulingIgnoredDuringExecution" -}}
  {{- $_ := set $pods $key (append (get $pods $key | default list) $together) -}}
  {{- $_ := set $affinity "podAffinity" $pods -}}
{{- end -}}
{{- with $affinity }}{{ toYaml . }}{{ end -}}
{{- end }}

{{/* The data of the chart's own Secret, or nothing. */}}
{{- define "outrider.secretData" -}}
{{- range $name := list "hfToken" "apiKey" }}
{{- $secret := get $.Values $name }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "give %s.value or %s.existingSecret, not both" $name $name) }}
{{- else if $secret.value }}
{{ $secret.key }}: {{ $secret.value | b64enc | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "outrider.env" -}}
{{- range $variable, $secret := dict "HF_TOKEN" .Values.hfToken "OUTRIDER_API_KEY" .Values.apiKey }}
{{- if or $secret.value $secret.existingSecret }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.existingSecret | default (include "outrider.fullname" $) | quote }}
      key: {{ $secret.key | quote }}
{{- end }}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
