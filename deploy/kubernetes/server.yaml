apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stepgate-recordings
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 5Gi
---
apiVersion: v1
kind: Service
metadata:
  name: stepgate
spec:
  selector:
    app.kubernetes.io/name: stepgate
  ports:
    - {name: grpc, port: 6064, appProtocol: grpc}
    - {name: metrics, port: 9464}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepgate
spec:
  # All of a job's workers must reach the same server, so there are never two.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: stepgate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stepgate
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: stepgate
          imagePullPolicy: IfNotPresent
          command:
            - stepgate
            - serve
            - --listen=0.0.0.0:6064
            - --metrics=0.0.0.0:9464
            - --dir=/recordings
            - --dir-size=4GiB
          env:
            - {name: STEPGATE_TOKEN_FILE, value: /tokens/console.token}
          ports:
            - {name: grpc, containerPort: 6064}
            - {name: metrics, containerPort: 9464}
          # The kubelet's gRPC probe speaks no TLS. Under TLS, use tcpSocket for all three.
          startupProbe:
            grpc: {port: 6064}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            grpc: {port: 6064}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 6064}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /tokens, readOnly: true}
            - {name: recordings, mountPath: /recordings}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tokens
          secret:
            secretName: stepgate-tokens
            items: [{key: console.token, path: console.token}]
        - name: recordings
          persistentVolumeClaim: {claimName: stepgate-recordings}
        - name: tmp
          emptyDir: {}
