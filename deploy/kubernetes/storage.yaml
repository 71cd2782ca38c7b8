# NOT RUN on a cluster: only checked against the Kubernetes schemas.
# See docs/operations/schedulers.md.
#
# Where checkpoints go. Every stager and every trainer mounts it at the same path.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  # Add the storageClassName of a file system that all nodes share. User 1000 must be able to write.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
