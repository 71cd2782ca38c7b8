# NOT RUN on a cluster: only checked against the Kubernetes schemas.
# See docs/operations/schedulers.md.
#
# The cluster's cache, which is every node's upstream.
# It needs the Secret stoker-cluster, with `identity` and `allowed_keys`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stoker-cluster
data:
  stoker.toml: |
    [cache]
    listen = "0.0.0.0:7470"
    metrics_address = "0.0.0.0:9470"
    size_cap = "180 GiB"
    # object_store = "s3://bucket/prefix"
---
apiVersion: v1
kind: Service
metadata:
  name: stoker-cluster
spec:
  selector: {app.kubernetes.io/name: stoker-cluster}
  ports:
    - {name: cache, port: 7470, targetPort: cache}
    - {name: metrics, port: 9470, targetPort: metrics}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker-cluster-pods
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: stoker-cluster}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stoker-cluster
spec:
  serviceName: stoker-cluster-pods
  # A second replica would be a separate cache.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stoker-cluster}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stoker-cluster}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/arch: amd64}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        runAsGroup: 7470
        fsGroup: 7470
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: cache
          image: stoker-daemons:0.2.0
          command: [stoker-cache]
          env:
            - {name: STOKER_HOME, value: /etc/stoker}
          ports:
            - {name: cache, containerPort: 7470}
            - {name: metrics, containerPort: 9470}
          startupProbe:
            httpGet: {path: /-/ready, port: metrics}
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /-/ready, port: metrics}
          livenessProbe:
            httpGet: {path: /-/live, port: metrics}
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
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
              - configMap: {name: stoker-cluster}
              - secret: {name: stoker-cluster}
        - name: sockets
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
