{{- $name := include "rankwatch.name" . }}
{{- $scheme := ternary "HTTPS" "HTTP" .Values.tls.enabled }}
{{- range $component := list "gateway" "processor" "console" }}
{{- $own := index $.Values $component }}
{{- $this := list $ $component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rankwatch.metadata" $this | nindent 2 }}
spec:
  {{- if eq $component "console" }}
  # Its history and captures are files on one volume.
  replicas: 1
  strategy: {type: Recreate}
  {{- else }}
  replicas: {{ $own.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "rankwatch.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rankwatch.selector" $this | nindent 8 }}
      {{- if eq $component "processor" }}
      annotations:
        checksum/thresholds: {{ sha256sum $.Values.thresholds | quote }}
      {{- end }}
    spec:
      {{- include "rankwatch.placement" $this | nindent 6 }}
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rankwatch.selector" $this | nindent 14 }}
      containers:
        - name: {{ $component }}
          {{- include "rankwatch.image" (list $ "server") | nindent 10 }}
          command: [rankwatch]
          args:
            {{- include "rankwatch.args" $this | nindent 12 }}
          {{- with $own.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 7418}
            {{- if eq $component "gateway" }}
            - {name: grpc, containerPort: 7417}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 10
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /etc/rankwatch, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if eq $component "console" }}
            - {name: data, mountPath: /var/lib/rankwatch}
            {{- end }}
      volumes:
        - name: files
          projected:
            defaultMode: 288 # 0440
            sources:
              {{- include "rankwatch.files" $this | trim | nindent 14 }}
        - {name: tmp, emptyDir: {}}
        {{- if eq $component "console" }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ $own.storage.existingClaim | default (printf "%s-console" $name) | quote }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rankwatch.metadata" $this | nindent 2 }}
    app.kubernetes.io/component: {{ $component }}
spec:
  {{- if eq $component "processor" }}
  # This Service exists only so that Prometheus can discover the pods.
  clusterIP: None
  {{- else }}
  type: {{ $own.serviceType }}
  {{- end }}
  selector:
    {{- include "rankwatch.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: 7418, targetPort: http, appProtocol: {{ lower $scheme }}}
    {{- if eq $component "gateway" }}
    - {name: grpc, port: 7417, targetPort: grpc}
    {{- end }}
{{- if gt (int ($own.replicas | default 1)) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rankwatch.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  # While Kafka is down no pod is ready, and that must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rankwatch.selector" $this | nindent 6 }}
{{- end }}
{{- end }}
{{- if not .Values.console.storage.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "rankwatch.metadata" (list . "console") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.console.storage.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.console.storage.size }}}
{{- end }}
{{- with .Values.thresholds }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rankwatch.metadata" (list $ "thresholds") | nindent 2 }}
data:
  thresholds.toml: {{ toJson . }}
{{- end }}
