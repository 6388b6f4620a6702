# MoCo v2 on 4 nodes of 8 GPUs, from packed shards in a bucket. See docs/clusters.md.
#   kubectl apply -f examples/pretrain-job.yaml
# It needs the image of examples/Dockerfile, a secret `bucket-keys` with the AWS_* variables,
# and a ReadWriteMany claim `runs`.
apiVersion: v1
kind: Service
metadata:
  name: mocofast
spec:
  clusterIP: None  # So that each pod has a name, such as mocofast-0.mocofast.
  publishNotReadyAddresses: true
  selector:
    job-name: mocofast
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mocofast
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12  # A crash ends all four pods, so the run continues after three crashes.
  podFailurePolicy:  # It needs Kubernetes 1.26 or later. The first rule that matches applies.
    rules:
      - action: Ignore  # The cluster has evicted or preempted the pod.
        onPodConditions:
          - {type: DisruptionTarget}
      - action: Ignore  # The ranks have saved after a signal.
        onExitCodes: {containerName: pretrain, operator: In, values: [75]}
      - action: FailJob  # The input has a mistake, which another attempt would repeat.
        onExitCodes: {containerName: pretrain, operator: In, values: [2]}
  template:
    spec:
      subdomain: mocofast
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # To save after SIGTERM. See the time-out in `env`.
      containers:
        - name: pretrain
          image: mocofast
          command:
            - /opt/mocofast/examples/launch.py  # torchrun, but it exits with the ranks' status.
            - --nnodes=4
            - --nproc-per-node=8
            - --node-rank=$(NODE)
            - --master-addr=mocofast-0.mocofast
            - --master-port=29400
            - --module
            - mocofast
            - pretrain
            - --preset=v2
            - --data.path=s3://bucket/shards
            - --data.cache_gb=32
            - --train.batch_size=1024
            - --out=/runs/v2
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: XDG_CACHE_HOME
              value: /cache
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT  # Or torchrun kills the ranks after 30 seconds.
              value: "110"
          envFrom:
            - secretRef:
                name: bucket-keys
          resources:
            requests:
              cpu: 88  # 11 for each GPU, which fits a node with 96.
              memory: 256Gi
              ephemeral-storage: 64Gi  # The cache and the logs.
              nvidia.com/gpu: 8
            limits:
              memory: 256Gi
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}  # For NCCL.
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        - {name: cache, emptyDir: {sizeLimit: 48Gi}}
        - {name: shm, emptyDir: {medium: Memory}}
