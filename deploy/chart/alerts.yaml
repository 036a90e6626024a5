# Prometheus alert rules for warmroute. Give this file to Prometheus under `rule_files`, or set
# prometheusRule.enabled in the chart. The routers of one job and namespace count as one.
groups:
- name: warmroute
  rules:
  - alert: WarmrouteTargetsMissed
    # The second condition keeps a few requests on a quiet night from waking anyone.
    expr: |
      sum by (namespace, job, model_name) (rate(warmroute_targets_total{outcome="missed"}[5m]))
        / sum by (namespace, job, model_name) (rate(warmroute_targets_total[5m])) > 0.1
      and sum by (namespace, job, model_name) (increase(warmroute_targets_total{outcome="missed"}[5m])) >= 5
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} miss their latency targets."
      runbook: docs/guides/troubleshooting.md#requests-miss-their-targets

  - alert: WarmrouteRequestsFailing
    expr: |
      sum by (namespace, job, model_name) (rate(llm_d_epp_request_error_total{error_code=~"5..|backend_.*|.*_unavailable|no_endpoints|plugin_failed"}[5m]))
        / sum by (namespace, job, model_name) (rate(llm_d_epp_request_total[5m])) > 0.05
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} fail."
      runbook: docs/guides/troubleshooting.md#requests-fail

  - alert: WarmrouteRequestsRefused
    expr: |
      sum by (namespace, job, model_name) (rate(llm_d_epp_request_error_total{error_code=~"429|saturated|ttl_expired|router_busy|no_eligible_endpoint"}[5m]))
        / sum by (namespace, job, model_name) (rate(llm_d_epp_request_total[5m])) > 0.05
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} are refused for overload."
      runbook: docs/guides/troubleshooting.md#requests-are-refused-for-overload

  - alert: WarmrouteModelHasNoServer
    # Demand, not the count alone, so that a model that was scaled to zero on purpose is no alarm.
    expr: |
      max by (namespace, job, model_name) (warmroute_desired_replicas) > 0
      unless max by (namespace, job, model_name) (warmroute_model_ready_endpoints) > 0
      unless max by (namespace, job, model_name) (
        warmroute_desired_replicas{model_name=""} and on (namespace, job) llm_d_epp_ready_endpoints > 0)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "There is demand for the model {{ $labels.model_name }}, and no healthy server."
      runbook: docs/guides/troubleshooting.md#a-model-has-no-healthy-server

  - alert: WarmrouteSessionsDoNotFit
    # Each worker counts its own paused turns. With room for all, one or two turns in ten still lose
    # their cache, after long pauses.
    expr: |
      sum by (namespace, job, model_name) (avg_over_time(warmroute_paused_sessions[5m])) >= 1
      or sum by (namespace, job, model_name) (increase(warmroute_session_turns_total{cache="lost"}[5m])) >= 10
        and sum by (namespace, job, model_name) (rate(warmroute_session_turns_total{cache="lost"}[5m]))
          / sum by (namespace, job, model_name) (rate(warmroute_session_turns_total[5m])) > 1 / 3
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "The sessions of {{ $labels.model_name }} do not fit in its servers' caches, so turns are paused or computed again."
      runbook: docs/guides/troubleshooting.md#sessions-do-not-fit-in-the-caches

  - alert: WarmrouteServerOutOfService
    # One that keeps failing its trials goes back and forth between these states.
    expr: |
      max by (namespace, job, model_server_endpoint) (warmroute_endpoint_state{state=~"down|ejected|on_trial"}) > 0
      and max by (namespace, job, model_server_endpoint) (max_over_time(warmroute_endpoint_state{state=~"down|ejected"}[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.model_server_endpoint }} has been down or ejected for ten minutes."
      runbook: docs/guides/troubleshooting.md#a-server-is-out-of-service

  - alert: WarmrouteServerFailing
    expr: |
      sum by (namespace, job, model_server_endpoint) (rate(warmroute_endpoint_failures_total[5m]))
        / sum by (namespace, job, model_server_endpoint) (rate(warmroute_endpoint_requests_total[5m])) > 0.05
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.model_server_endpoint }} fails {{ $value | humanizePercentage }} of its requests."
      runbook: docs/guides/troubleshooting.md#one-server-fails-requests

  - alert: WarmrouteServerCutsOnStop
    expr: sum by (namespace, job) (increase(warmroute_stop_cuts_total[30m])) > 0
    labels: {severity: warning}
    annotations:
      summary: A model server cut open requests as it stopped.
      runbook: docs/guides/troubleshooting.md#a-server-cuts-requests-as-it-stops

  - alert: WarmrouteServerSlow
    # A mean over time, since a server that is avoided gives few answers to go by.
    # The router's log and its dashboard call a server slow below the same speed.
    expr: |
      avg by (namespace, job, model_server_endpoint) (avg_over_time(warmroute_endpoint_relative_speed[5m])) < 0.25
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.model_server_endpoint }} runs at {{ $value | humanizePercentage }} of its peers' speed."
      runbook: docs/guides/troubleshooting.md#one-server-is-slow

  - alert: WarmrouteConfigRefused
    # The series appears with the first refusal, which `increase` alone would miss.
    expr: |
      max by (namespace, job) (
        increase(warmroute_reloads_total{outcome="refused"}[30m]) > 0
        or warmroute_reloads_total{outcome="refused"} unless warmroute_reloads_total{outcome="refused"} offset 30m)
    labels: {severity: warning}
    annotations:
      summary: The router refused a new config, and still runs the old one.
      runbook: docs/guides/troubleshooting.md#a-config-change-has-no-effect

  - alert: WarmrouteFileRefused
    # A file that only may be cut short applies well within this minute.
    expr: max by (namespace, job, file) (warmroute_file_refused) > 0
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: "The router refuses its {{ $labels.file }} file, and goes by an earlier version."
      runbook: docs/guides/troubleshooting.md#a-config-change-has-no-effect

  - alert: WarmrouteStoreDisconnected
    expr: min by (namespace, job, instance) (warmroute_store_connected) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "The router {{ $labels.instance }} has lost its store, and sees only its own requests."
      runbook: docs/guides/troubleshooting.md#replicas-do-not-share-what-they-know

  - alert: WarmrouteRouterDown
    expr: up == 0 and on (namespace, job, instance) max_over_time(llm_d_epp_info[1d])
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: "The router {{ $labels.instance }} does not answer Prometheus."
      runbook: docs/guides/troubleshooting.md#the-router-does-not-answer
