# A job on several nodes that share nothing but a bucket. Set the image, the bucket, the nodes and their GPUs, then:
#
#   kubectl create secret generic dgcnhn-store --from-env-file store.env    # AWS_ACCESS_KEY_ID and its siblings
#   kubectl apply --filename launch/kubernetes.yaml
#
# With a service account that may use the bucket, no secret is needed.
apiVersion: v1
kind: Service
metadata:
  name: dgcnhn
spec:
  clusterIP: None  # which gives each pod a name
  publishNotReadyAddresses: true
  selector:
    app: dgcnhn
  ports:
    - name: rendezvous
      port: 29400
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dgcnhn
spec:
  completionMode: Indexed
  completions: 2  # the nodes, as are `parallelism` and NODES
  parallelism: 2
  backoffLimit: 6  # a lost pod is replaced. If it had the rendezvous, all end, start again and resume
  ttlSecondsAfterFinished: 604800
  template:
    metadata:
      labels:
        app: dgcnhn
    spec:
      subdomain: dgcnhn
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # for the last checkpoint
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
      containers:
        - name: trainer
          image: dgl-dgcnhn:0.4.0
          command: [/opt/dgcnhn/launch/multi_node.sh]
          args: [s3://BUCKET/parts, --out, s3://BUCKET/run, --resume]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: NODE_ADDRESS
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODES
              value: "2"
            - name: RENDEZVOUS
              value: dgcnhn-0.dgcnhn.$(NAMESPACE).svc.cluster.local:29400
            - name: RESTARTS
              value: "3"
            - name: PET_RDZV_CONF  # the first pod may still be pulling its image
              value: read_timeout=600
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "110"
          envFrom:
            - secretRef:
                name: dgcnhn-store
                optional: true
          ports:
            - containerPort: 29400
          resources:
            requests:
              cpu: "8"
              memory: 32Gi
            limits:
              memory: 32Gi
              nvidia.com/gpu: "1"  # a rank for each
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: scratch
              mountPath: /tmp
            - name: shared-memory  # for NCCL between the GPUs of a node
              mountPath: /dev/shm
      volumes:
        - name: scratch
          emptyDir: {}
        - name: shared-memory
          emptyDir:
            medium: Memory
