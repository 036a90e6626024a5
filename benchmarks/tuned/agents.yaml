presets:
- conversation-cache-aware-tuned
- lmetric
llama8b-10s:
  knee: 20
  run_seconds: 1600
  settings:
    session-pin:
      load: tokens
    thunder-agent: {}
    progress-ttl:
      bindingStrategy: reasoning_token_balance
      highWatermarkRatio: 1.0
      lowWatermarkRatio: 0.85
      maxSegmentRounds: 14
      statsWindowSize: 20
      maxActingTtlSeconds: 20
      missCostFactor: 5
      globalQueue: true
llama8b-300s:
  knee: 35
  run_seconds: 2300
  settings:
    session-pin:
      load: sessions
    thunder-agent:
      intervalSeconds: 1
      actingTokenWeight: 0.5
    progress-ttl:
      bindingStrategy: least_program_count
      highWatermarkRatio: 1.0
      lowWatermarkRatio: 0.85
      maxSegmentRounds: 40
      statsWindowSize: 20
      maxActingTtlSeconds: 20
      missCostFactor: 5
qwen32b-10s:
  knee: 12
  run_seconds: 3100
qwen32b-300s:
  knee: 21
  run_seconds: 4600
llama70b-10s:
  knee: 22
  run_seconds: 2000
llama70b-300s:
  knee: 34
  run_seconds: 2700
