# Four workers. Put your own image and command here; it needs Stepgate installed.
apiVersion: batch/v1
kind: Job
metadata:
  name: linear
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: stepgate
          imagePullPolicy: IfNotPresent
          command:
            - stepgate
            - run
            - --debugger=stepgate:6064
            - --
            - python
            - /examples/linear.py
            - --steps=100000
          env:
            - {name: STEPGATE_TOKEN_FILE, value: /tokens/worker.token}
            - {name: STEPGATE_WORLD_SIZE, value: "4"}
            - name: STEPGATE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: STEPGATE_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /tokens, readOnly: true}
      volumes:
        - name: tokens
          secret:
            secretName: stepgate-tokens
            items: [{key: worker.token, path: worker.token}]
