# One prefill, one decode and their router, with SGLang. ../Dockerfile builds the image.
# First: kubectl create secret generic pdfsm --from-literal=secret="$(openssl rand -hex 32)"
#
# All that is named rev1 serves one revision of the weights, which cannot be edited. To roll out another,
# copy this file, replace rev1 with rev2, set its REVISION, and apply it. Once it is ready, delete the old one:
#   kubectl delete deployment,statefulset,service,configmap -l weights=rev1
apiVersion: v1
kind: ConfigMap
metadata:
  name: model-rev1
  labels: { weights: rev1 }
immutable: true
data:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  REVISION: 12fd25f77366fa6b3b4b768ec3050bf629380bac
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefill-rev1
  labels: { weights: rev1 }
spec:
  serviceName: pdfsm-rev1
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: pdfsm, role: prefill, weights: rev1 }
  template:
    metadata:
      labels: { app: pdfsm, role: prefill, weights: rev1 }
    spec:
      terminationGracePeriodSeconds: 120
      volumes: [{ name: shm, emptyDir: { medium: Memory } }]
      containers:
        - name: engine
          image: pdfsm-sglang:1.0.1
          command: [python3, -m, sglang.launch_server, --model-path, $(MODEL), --revision, $(REVISION)]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --enable-metrics
            - --disaggregation-mode=prefill
            - --disaggregation-transfer-backend=pdfsm
          envFrom: [{ configMapRef: { name: model-rev1 } }]
          env:
            - { name: SGLANG_HOST_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: PDFSM_SECRET, valueFrom: { secretKeyRef: { name: pdfsm, key: secret } } }
            - { name: PDFSM_PORT_RANGE, value: 15000-15999 }
            - { name: PDFSM_METRICS_PORT, value: "9400" }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: pdfsm-status, containerPort: 9400 }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts: [{ name: shm, mountPath: /dev/shm }]
          startupProbe: { httpGet: { path: /health, port: http }, timeoutSeconds: 10, failureThreshold: 90 }
          readinessProbe: { httpGet: { path: /health, port: pdfsm-status }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /health, port: pdfsm-status }, timeoutSeconds: 5 }
          # Time for the router to stop sending. SIGTERM then drains the transfers that are left.
          lifecycle:
            preStop: { exec: { command: [sleep, "30"] } }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: decode-rev1
  labels: { weights: rev1 }
spec:
  serviceName: pdfsm-rev1
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: pdfsm, role: decode, weights: rev1 }
  template:
    metadata:
      labels: { app: pdfsm, role: decode, weights: rev1 }
    spec:
      terminationGracePeriodSeconds: 120
      volumes: [{ name: shm, emptyDir: { medium: Memory } }]
      containers:
        - name: engine
          image: pdfsm-sglang:1.0.1
          command: [python3, -m, sglang.launch_server, --model-path, $(MODEL), --revision, $(REVISION)]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --enable-metrics
            - --disaggregation-mode=decode
            - --disaggregation-transfer-backend=pdfsm
          envFrom: [{ configMapRef: { name: model-rev1 } }]
          env:
            - { name: SGLANG_HOST_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: PDFSM_SECRET, valueFrom: { secretKeyRef: { name: pdfsm, key: secret } } }
            - { name: PDFSM_PORT_RANGE, value: 15000-15999 }
            - { name: PDFSM_METRICS_PORT, value: "9400" }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: pdfsm-status, containerPort: 9400 }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts: [{ name: shm, mountPath: /dev/shm }]
          startupProbe: { httpGet: { path: /health, port: http }, timeoutSeconds: 10, failureThreshold: 90 }
          readinessProbe: { httpGet: { path: /health, port: pdfsm-status }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /health, port: pdfsm-status }, timeoutSeconds: 5 }
          # Time for the router to stop sending. SIGTERM then drains the transfers that are left.
          lifecycle:
            preStop: { exec: { command: [sleep, "30"] } }
---
apiVersion: v1
kind: Service
metadata:
  name: pdfsm-rev1
  labels: { weights: rev1 }
spec:
  # It gives each engine a name of its own. Decode must reach the very prefill that the router chose.
  clusterIP: None
  selector: { app: pdfsm, weights: rev1 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router-rev1
  labels: { weights: rev1 }
spec:
  replicas: 1
  selector:
    matchLabels: { app: pdfsm-router, weights: rev1 }
  template:
    metadata:
      labels: { app: pdfsm-router, weights: rev1 }
    spec:
      containers:
        - name: router
          image: pdfsm-sglang:1.0.1
          # For more replicas, add prefill-rev1-1, decode-rev1-1 and so on.
          command: [python3, -m, sglang_router.launch_router, --pd-disaggregation]
          args: [--host, 0.0.0.0, --port, "8000",
                 --prefill, "http://prefill-rev1-0.pdfsm-rev1:8000", "8998", --decode, "http://decode-rev1-0.pdfsm-rev1:8000"]
          ports: [{ name: http, containerPort: 8000 }]
          readinessProbe: { httpGet: { path: /readiness, port: http } }
---
# Clients call this. During a rollout it leads to the routers of both revisions.
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: { app: pdfsm-router }
  ports: [{ name: http, port: 8000 }]
---
# The secret keeps strangers out. This policy also keeps their traffic away.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdfsm
spec:
  podSelector:
    matchLabels: { app: pdfsm }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: { app: pdfsm } } }]
      ports: [{ port: 8000 }, { port: 8998 }, { port: 15000, endPort: 15999 }]
    - from: [{ podSelector: { matchLabels: { app: pdfsm-router } } }]
      ports: [{ port: 8000 }]
    - from: [{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } } }]
      ports: [{ port: 8000 }, { port: 9400 }]
