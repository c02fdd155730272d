# A StatefulSet only so that each worker gets its disk back, which keeps restarts short.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stream-pv
spec:
  serviceName: stream-pv
  replicas: 2
  podManagementPolicy: Parallel
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9108"
    spec:
      # A Service named stream-pv would otherwise inject STREAM_PV_* variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # A worker exits within 15 seconds of SIGTERM.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stream-pv
      containers:
        - name: stream-pv
          image: stream-pv
          args: [run]
          envFrom:
            - configMapRef:
                name: stream-pv
          env:
            - name: STREAM_PV_METRICS_HOST
              value: 0.0.0.0
            - name: STREAM_PV_STATE_DIR
              value: /var/lib/stream-pv
          ports:
            - name: http
              containerPort: 9108
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { cpu: "2", memory: 3Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: state, mountPath: /var/lib/stream-pv }
            - { name: secrets, mountPath: /etc/stream-pv/secrets, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: secrets
          secret:
            secretName: stream-pv
            optional: true
            defaultMode: 0440
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
