# NOT RUN on a cluster: only checked against the Kubernetes schemas.
# See docs/operations/schedulers.md.
#
# Each node's four daemons. Training pods reach them through the node's /run/stoker.
# It needs storage.yaml, and the Secret stoker-node, with `identity` and `cluster_key`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stoker-node
data:
  stoker.toml: |
    [cache]
    metrics_address = "0.0.0.0:9470"
    size_cap = "20 GiB"

    [compile]
    metrics_address = "0.0.0.0:9471"
    # Bubblewrap needs user namespaces, which most runtimes refuse to a container.
    allow_unconfined = true

    [stager]
    metrics_address = "0.0.0.0:9472"
    # Two or three times the state of the node's ranks. Keep the container's memory above it.
    memory_budget = "32 GiB"

    [agent]
    metrics_address = "0.0.0.0:9473"
    memory_limit = "4 GiB"
---
# For Prometheus to find each node's daemons.
apiVersion: v1
kind: Service
metadata:
  name: stoker-node
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: stoker-node}
  ports:
    - {name: cache, port: 9470, targetPort: cache}
    - {name: compile, port: 9471, targetPort: compile}
    - {name: stager, port: 9472, targetPort: stager}
    - {name: agent, port: 9473, targetPort: agent}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stoker-node
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stoker-node}
  # One node at a time, and its old pod ends first, since two could not share /run/stoker. Saves on
  # that node wait for the new stager.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stoker-node}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/arch: amd64}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # For the stager to write every job's newest step.
      terminationGracePeriodSeconds: 600
      securityContext:
        runAsUser: 7470
        runAsGroup: 7470
        fsGroup: 7470
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        # The kubelet makes a hostPath for root alone, and each daemon makes a folder in these.
        - name: folders
          image: stoker-daemons:0.2.0
          command:
            - sh
            - -ec
            - |
              install -d -o root -g stoker -m 1775 /run/stoker /var/lib/stoker
              install -d -o root -g stoker -m 3770 /var/lib/stoker/jobs
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: sockets, mountPath: /run/stoker}
            - {name: data, mountPath: /var/lib/stoker}
      containers:
        - name: cache
          image: stoker-daemons:0.2.0
          command: [stoker-cache]
          env:
            - {name: STOKER_HOME, value: /etc/stoker}
            - name: CLUSTER_KEY
              valueFrom:
                secretKeyRef: {name: stoker-node, key: cluster_key}
            - {name: STOKER_CACHE_UPSTREAM, value: "$(CLUSTER_KEY)@stoker-cluster:7470"}
          ports:
            - {name: cache, containerPort: 9470}
          startupProbe:
            httpGet: {path: /-/ready, port: cache}
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /-/ready, port: cache}
          livenessProbe:
            httpGet: {path: /-/live, port: cache}
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /etc/stoker, readOnly: true}
            - {name: sockets, mountPath: /run/stoker}
            - {name: data, mountPath: /var/lib/stoker}

        - name: compile
          # It builds with the trainer's compiler, Python and Triton, at the trainer's paths.
          image: stoker-trainer:0.2.0
          command: [stoker-compile]
          env:
            - {name: STOKER_HOME, value: /etc/stoker}
          ports:
            - {name: compile, containerPort: 9471}
          readinessProbe:
            httpGet: {path: /-/ready, port: compile}
          livenessProbe:
            httpGet: {path: /-/live, port: compile}
            failureThreshold: 6
          # The limits set the number of workers.
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "8", memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /etc/stoker, readOnly: true}
            - {name: sockets, mountPath: /run/stoker}
            - {name: data, mountPath: /var/lib/stoker}

        - name: stager
          image: stoker-daemons:0.2.0
          command: [stoker-stager]
          env:
            - {name: STOKER_HOME, value: /etc/stoker}
          ports:
            - {name: stager, containerPort: 9472}
          # No liveness probe: a restart would lose the steps that slow storage has not yet taken.
          readinessProbe:
            httpGet: {path: /-/ready, port: stager}
          resources:
            requests: {cpu: "1", memory: 34Gi}
            limits: {memory: 34Gi}
          securityContext:
            # It serves only its own user, so this is the trainers'.
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /etc/stoker, readOnly: true}
            - {name: sockets, mountPath: /run/stoker}
            - {name: data, mountPath: /var/lib/stoker}
            - {name: checkpoints, mountPath: /checkpoints}

        - name: agent
          image: stoker-daemons:0.2.0
          command: [stoker-agent]
          env:
            - {name: STOKER_HOME, value: /etc/stoker}
          ports:
            - {name: agent, containerPort: 9473}
          readinessProbe:
            httpGet: {path: /-/ready, port: agent}
          livenessProbe:
            httpGet: {path: /-/live, port: agent}
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /etc/stoker, readOnly: true}
            - {name: sockets, mountPath: /run/stoker}
            - {name: data, mountPath: /var/lib/stoker}
      volumes:
        - name: home
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: stoker-node}
              - secret:
                  name: stoker-node
                  items:
                    - {key: identity, path: identity}
        - name: sockets
          hostPath: {path: /run/stoker, type: DirectoryOrCreate}
        - name: data
          hostPath: {path: /var/lib/stoker, type: DirectoryOrCreate}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
