# For `serve deploy deploy/ray-serve.yaml`, on a Ray cluster whose nodes have cogmill[ray] installed.
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: cogmill
    route_prefix: /
    import_path: cogmill.serving.ray:build
    args: # any load option, and these three
      model: Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4
      # loras: /mnt/loras  # a folder of adapters on each node, or their locations by name
      min_replicas: 1
      max_replicas: 8
      max_waiting: 256
