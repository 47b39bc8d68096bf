# For `serve deploy deploy/ray-serve.yaml`, on a Ray cluster whose nodes have cogmill[ray] installed.
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: cogmill
    route_prefix: /
    import_path: cogmill.serving.ray:build
    args: # any load option, any of the server's options, and the last three
      model: Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4
      # loras: /mnt/loras  # a folder of adapters on each node, or their locations by name
      # served_model_name: assistant
      # allow_lora_updates: true  # set COGMILL_API_KEY on the nodes too
      min_replicas: 1
      max_replicas: 8
      max_waiting: 256
