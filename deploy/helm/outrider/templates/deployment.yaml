apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "outrider.metadata" . | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.replicaCount) }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  strategy:
    {{- if eq .Values.strategy.type "Recreate" }}
    type: Recreate
    {{- else }}
    {{- toYaml .Values.strategy | nindent 4 }}
    {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 300 }}
  selector:
    matchLabels:
      {{- include "outrider.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outrider.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        {{- /* A new token or key replaces the pods. */}}
        checksum/secret: {{ include "outrider.secretData" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      containers:
        - name: outrider
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --model
            - {{ .Values.model | quote }}
            {{- with .Values.draft }}
            - --draft
            - {{ . | quote }}
            {{- end }}
            {{- with .Values.servedModelName }}
            - --served-model-name
            - {{ . | quote }}
            {{- end }}
            {{- with .Values.device }}
            - --device
            - {{ . | quote }}
            {{- end }}
            - --port
            - {{ .Values.containerPort | quote }}
            - --shutdown-timeout
            - {{ .Values.drain.timeoutSeconds | quote }}
            {{- range .Values.extraArgs }}
            {{- /* A plain quote would write a million as 1e+06. */}}
            - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
            {{- end }}
          {{- with include "outrider.env" . | trim }}
          env:
            {{- . | nindent 12 }}
          {{- end }}
          ports:
            - { name: http, containerPort: {{ .Values.containerPort }} }
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 }}
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.drain.delaySeconds | quote }}]
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.models.existingClaim }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      {{- /* The last 5 s are for the replies that are cut off to say so. */}}
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      volumes:
        - name: cache
          {{- with include "outrider.cacheClaim" . }}
          persistentVolumeClaim: { claimName: {{ . | quote }} }
          {{- else }}
          emptyDir: { sizeLimit: {{ .Values.cache.size | quote }} }
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.models.existingClaim }}
        - name: models
          persistentVolumeClaim: { claimName: {{ . | quote }}, readOnly: true }
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with include "outrider.affinity" . }}
      affinity:
        {{- . | nindent 8 }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
