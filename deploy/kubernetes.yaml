# Cog's server on Kubernetes. Replace the image with the one that you pushed; docs/deploying.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cogmill
spec:
  replicas: 2
  # An old pod gives up its GPU before a new one starts. By default the new one would wait for a spare GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  progressDeadlineSeconds: 3600 # the old pod's grace period, the image's download, and the whole startup probe
  selector:
    matchLabels:
      app: cogmill
  template:
    metadata:
      labels:
        app: cogmill
    spec:
      terminationGracePeriodSeconds: 300
      containers:
        - name: cogmill
          image: registry.example.com/cogmill:0.3.0
          ports:
            - name: http
              containerPort: 5000
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: "1"
          lifecycle:
            preStop: # lets the Service stop sending before the server stops listening
              exec:
                command: [sleep, "5"]
          # /health-check answers 200 even when the worker is dead, so an httpGet probe would never fail. These read
          # its status. BUSY only means that every slot is taken.
          startupProbe:
            exec: &serving
              command:
                - python
                - -c
                - |
                  import json, os, sys, urllib.request
                  url = f"http://127.0.0.1:{os.environ.get('PORT', 5000)}/health-check"
                  sys.exit(json.load(urllib.request.urlopen(url, timeout=8))["status"] not in ("READY", "BUSY"))
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 240
          readinessProbe:
            exec: *serving
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 1
          livenessProbe:
            exec: *serving
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
---
apiVersion: v1
kind: Service
metadata:
  name: cogmill
spec:
  selector:
    app: cogmill
  ports:
    - name: http
      port: 80
      targetPort: http
