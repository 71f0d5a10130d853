# A job that brings its own agent, for clusters that allow no DaemonSet. It meets the `restricted` Pod Security
# Standard. Its image has rankwatch installed, for `rankwatch run`. The Secret is a copy, in the job's namespace,
# of the chart's `agent` token and `ca.crt`.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      # The agent sees this pod's processes and no others. It must run as their user.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: rankwatch
          image: rankwatch-agent:0.1.0
          # A sidecar: it starts before the job, and ends with it.
          restartPolicy: Always
          command: [rankwatch]
          args:
            - agent
            # No two agents may have one name. If such pods can share a node, add the pod's name to this.
            - --node=$(NODE_NAME)
            - --data-dir=/rankwatch/data
            - --gateway=rankwatch-gateway.rankwatch.svc:7417
            - --token-file=/etc/rankwatch/agent
            - --tls-ca=/etc/rankwatch/ca.crt
            - --disable-collector=uprobes
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: rankwatch, mountPath: /rankwatch}
            - {name: credentials, mountPath: /etc/rankwatch, readOnly: true}
      containers:
        - name: train
          image: your-training-image
          command: [rankwatch]
          args: [run, --data-dir=/rankwatch/data, --, torchrun, --standalone, --nproc-per-node=8, train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: rankwatch, mountPath: /rankwatch}
      volumes:
        - {name: rankwatch, emptyDir: {}}
        - {name: credentials, secret: {secretName: rankwatch-agent}}
