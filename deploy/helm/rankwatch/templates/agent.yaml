{{- if .Values.agent.enabled }}
{{- $name := include "rankwatch.name" . }}
{{- $this := list . "agent" }}
{{- $role := printf "%s:%s-agent" .Release.Namespace $name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rankwatch.metadata" $this | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  labels:
    {{- include "rankwatch.labels" . | nindent 4 }}
rules:
  # The owners and annotations of the node's pods. RBAC cannot narrow this to one node, or to metadata.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # Lets the agent report a mistyped annotation to the pod's owner.
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $role }}
  labels:
    {{- include "rankwatch.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-agent, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rankwatch.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rankwatch.selector" $this | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.agent.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "rankwatch.selector" $this | nindent 8 }}
    spec:
      {{- include "rankwatch.placement" $this | nindent 6 }}
      serviceAccountName: {{ $name }}-agent
      # Ranks are found in the node's process table, and NVML and uprobes know them by the node's PIDs.
      hostPID: true
      containers:
        - name: agent
          {{- include "rankwatch.image" (list . "agent") | nindent 10 }}
          # From a container's own cgroup namespace, the cgroups of other pods cannot be named.
          command: [nsenter, --cgroup=/proc/1/ns/cgroup, rankwatch]
          args:
            - agent
            - --node=$(NODE_NAME)
            - --kubernetes
            - --data-dir=/var/lib/rankwatch
            - --sys-root=/host/sys
            - --gateway={{ $name }}-gateway:7417
            - --token-file=/etc/rankwatch/agent.token
            - {{ ternary "--tls-ca=/etc/rankwatch/ca.crt" "--insecure" .Values.tls.enabled }}
            {{- with .Values.cluster }}
            - {{ printf "--cluster=%s" . | quote }}
            {{- end }}
            {{- with .Values.agent }}
            - --profiling-mode={{ .profilingMode }}
            {{- if .annotatedOnly }}
            - --annotated-only
            {{- end }}
            {{- range .includeNamespaces }}
            - {{ printf "--include-namespace=%s" . | quote }}
            {{- end }}
            {{- range .excludeNamespaces }}
            - {{ printf "--exclude-namespace=%s" . | quote }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # NVIDIA's runtime then mounts NVML and every GPU, and none is taken from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- with .Values.agent.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources:
            {{- toYaml .Values.agent.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if .Values.agent.privileged }}
            privileged: true
            {{- else }}
            capabilities:
              drop: [ALL]
              add:
                # Uprobes and BPF; joining the node's cgroup namespace, and a job's network namespace.
                - SYS_ADMIN
                # Reading other users' /proc files, sampling their stacks, and attaching for a capture.
                - SYS_PTRACE
                # Opening a job's libraries and sockets, whoever owns them.
                - DAC_OVERRIDE
                # The helper that parses a job's library gives up root first, and is ended if it takes too long.
                - SETUID
                - SETGID
                - KILL
                # Locked memory for BPF maps, before Linux 5.11.
                - SYS_RESOURCE
            # With those capabilities, the runtime's own filter lets bpf, perf_event_open and ptrace through.
            seccompProfile: {type: RuntimeDefault}
            # The default AppArmor profile and SELinux type forbid looking at processes outside the container.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            - {name: files, mountPath: /etc/rankwatch, readOnly: true}
            - {name: data, mountPath: /var/lib/rankwatch}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: files
          projected:
            defaultMode: 256 # 0400
            sources:
              {{- include "rankwatch.secretFile" (list (include "rankwatch.tokensSecret" .) "agent" "agent.token") | nindent 14 }}
              {{- if .Values.tls.enabled }}
              {{- include "rankwatch.secretFile" (list (include "rankwatch.tlsSecret" .) "ca.crt" "ca.crt") | nindent 14 }}
              {{- end }}
        # The spool must outlive the pod.
        - name: data
          hostPath: {path: {{ quote .Values.agent.hostDataDir }}, type: DirectoryOrCreate}
        # The node's cgroups and InfiniBand counters.
        - name: sys
          hostPath: {path: /sys, type: Directory}
        - {name: tmp, emptyDir: {}}
{{- end }}
