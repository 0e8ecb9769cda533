# One prefill and one decode, with vLLM. The image is vLLM's own, plus `pip install pdfsm`.
# First: kubectl create secret generic pdfsm --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 1
  selector:
    matchLabels: { app: pdfsm, role: prefill }
  template:
    metadata:
      labels: { app: pdfsm, role: prefill }
    spec:
      terminationGracePeriodSeconds: 120
      volumes: [{ name: shm, emptyDir: { medium: Memory } }]
      containers:
        - name: vllm
          image: example.com/vllm-with-pdfsm:0.36.0
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --port, "8000", --shutdown-timeout, "60"]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "PdfsmConnector", "kv_connector_module_path": "pdfsm.hosts.vllm",
              "kv_role": "kv_producer", "kv_connector_extra_config": {"port": 8998}}
          env:
            - { name: VLLM_HOST_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: PDFSM_SECRET, valueFrom: { secretKeyRef: { name: pdfsm, key: secret } } }
            - { name: PDFSM_PORT_RANGE, value: 15000-15999 }
            - { name: PDFSM_METRICS_PORT, value: "9400" }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: bootstrap, containerPort: 8998 }
            - { name: pdfsm-metrics, containerPort: 9400 }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts: [{ name: shm, mountPath: /dev/shm }]
          startupProbe: { httpGet: { path: /health, port: http }, periodSeconds: 10, failureThreshold: 90 }
          # Ready once every rank can be found. Alive while this rank's threads, group and fences work.
          readinessProbe: { httpGet: { path: /health, port: bootstrap }, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { httpGet: { path: /health, port: pdfsm-metrics }, periodSeconds: 10, timeoutSeconds: 5 }
          lifecycle:
            # The router stops sending, and decode fetches what is left, before SIGTERM.
            preStop: { exec: { command: [sleep, "30"] } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 1
  selector:
    matchLabels: { app: pdfsm, role: decode }
  template:
    metadata:
      labels: { app: pdfsm, role: decode }
    spec:
      terminationGracePeriodSeconds: 120
      volumes: [{ name: shm, emptyDir: { medium: Memory } }]
      containers:
        - name: vllm
          image: example.com/vllm-with-pdfsm:0.36.0
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --port, "8000", --shutdown-timeout, "60"]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "PdfsmConnector", "kv_connector_module_path": "pdfsm.hosts.vllm",
              "kv_role": "kv_consumer"}
          env:
            - { name: VLLM_HOST_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: PDFSM_SECRET, valueFrom: { secretKeyRef: { name: pdfsm, key: secret } } }
            - { name: PDFSM_PORT_RANGE, value: 15000-15999 }
            - { name: PDFSM_METRICS_PORT, value: "9400" }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: pdfsm-metrics, containerPort: 9400 }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts: [{ name: shm, mountPath: /dev/shm }]
          startupProbe: { httpGet: { path: /health, port: http }, periodSeconds: 10, failureThreshold: 90 }
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { httpGet: { path: /health, port: pdfsm-metrics }, periodSeconds: 10, timeoutSeconds: 5 }
          lifecycle:
            preStop: { exec: { command: [sleep, "30"] } }
---
apiVersion: v1
kind: Service
metadata:
  name: prefill
spec:
  selector: { app: pdfsm, role: prefill }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  selector: { app: pdfsm, role: decode }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdfsm
spec:
  podSelector:
    matchLabels: { app: pdfsm }
  policyTypes: [Ingress]
  ingress:
    # The secret keeps strangers out. This policy also keeps their traffic away.
    - from: [{ podSelector: { matchLabels: { app: pdfsm } } }]
      ports: [{ port: 8998 }, { port: 15000, endPort: 15999 }]
    - from: [{ podSelector: { matchLabels: { app: router } } }]
      ports: [{ port: 8000 }]
    - from: [{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } } }]
      ports: [{ port: 8000 }, { port: 9400 }]
