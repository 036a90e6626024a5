version: 1
load:
  type: poisson
  stages:
  - rate: 50.0
    num_requests: 12
  base_seed: 1
  lora_traffic_split:
  - name: base
    split: 0.5
  - name: sql
    split: 0.5
  traffic_split: []
data:
  type: shared_prefix
  shared_prefix:
    num_prompts_per_group: 1000000
    system_prompt_len:
      type: fixed
      min: 256
      max: 256
      mean: 256.0
    question_len:
      type: fixed
      min: 300
      max: 300
      mean: 300.0
    output_len:
      type: fixed
      min: 4
      max: 4
      mean: 4.0
api:
  streaming: true
server:
  base_url: http://127.0.0.1:46057
report:
  request_lifecycle:
    per_adapter_stage: true
  goodput:
    constraints:
      ttft: 2.0
