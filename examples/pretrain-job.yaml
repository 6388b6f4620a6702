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
  backoffLimit: 100  # One lost pod ends all four. Each comes back, and the run continues.
  template:
    spec:
      subdomain: mocofast
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # To save after SIGTERM.
      containers:
        - name: pretrain
          image: mocofast
          command:
            - torchrun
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
          envFrom:
            - secretRef:
                name: bucket-keys
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}  # For NCCL.
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        - {name: cache, emptyDir: {sizeLimit: 48Gi}}
        - {name: shm, emptyDir: {medium: Memory}}
