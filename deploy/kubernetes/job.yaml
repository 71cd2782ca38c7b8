# NOT RUN on a cluster: only checked against the Kubernetes schemas.
# See docs/operations/schedulers.md.
#
# An example of training on two nodes, with the daemons of daemonset.yaml.
# Its script is /opt/train/train.py, which you add to the trainer's image.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Gives each pod a name, such as train-0.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podReplacementPolicy: Failed
  # A pod that is preempted or evicted does not count towards backoffLimit.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Long enough to finish a step and store it, which `Checkpointer.steps` does on SIGTERM.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/arch: amd64}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {batch.kubernetes.io/job-name: train}
      securityContext:
        runAsNonRoot: true
        # The stager's user, and the other daemons' group.
        runAsUser: 1000
        runAsGroup: 7470
      initContainers:
        # A trainer that came before the node's daemons would start its own, which die with the pod.
        # Each daemon's folder is enough: a cache on a full volume is unhealthy, but stops no job.
        - name: wait-for-daemons
          image: stoker-trainer:0.2.0
          command:
            - sh
            - -c
            - until cd /run/stoker && ls -d cache compile agent stager-*; do sleep 2; done
          volumeMounts:
            - {name: sockets, mountPath: /run/stoker}
      containers:
        - name: train
          image: stoker-trainer:0.2.0
          # The first pod hosts the rendezvous, even if its name does not resolve yet.
          command:
            - sh
            - -c
            - |
              if [ "$JOB_COMPLETION_INDEX" = 0 ]; then first=true; else first=false; fi
              exec /opt/train/train.sh --rdzv-conf="is_host=$first" "$@"
            - train
          args: [train.py, --run-dir, /checkpoints/train]
          # No STOKER_HOME, so that the sockets in /run/stoker are used.
          env:
            - {name: NODES, value: "2"}
            - {name: RANKS_PER_NODE, value: "1"}
            - {name: RENDEZVOUS, value: "train-0.train:29400"}
          resources:
            # Add nvidia.com/gpu to the limits, and set RANKS_PER_NODE to match.
            requests: {cpu: "4", memory: 48Gi}
            limits: {memory: 48Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/stoker}
            - {name: jobs, mountPath: /var/lib/stoker/jobs}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: sockets
          hostPath: {path: /run/stoker, type: DirectoryOrCreate}
        - name: jobs
          hostPath: {path: /var/lib/stoker/jobs, type: DirectoryOrCreate}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        - name: shm
          emptyDir: {medium: Memory}
