# Cases for `promtool test rules`, which tests/real/test_alerts.py runs. Samples are a minute apart.
# Each asks for all alerts that fire, so it also shows that no other does.
rule_files: [../deploy/chart/alerts.yaml]
tests:
- name: a healthy router is silent, whatever its clients get wrong
  interval: 1m
  input_series:
  - {series: 'up{job="r", instance="r1"}', values: 1x60}
  - {series: 'up{job="not a router", instance="x"}', values: 0x60}
  - {series: 'llm_d_epp_info{job="r", instance="r1"}', values: 1x60}
  - {series: 'warmroute_targets_total{model_name="a", outcome="met"}', values: 0+950x60}
  - {series: 'warmroute_targets_total{model_name="a", outcome="missed"}', values: 0+50x60}
  - {series: 'warmroute_targets_total{model_name="quiet", outcome="missed"}', values: 0+0.5x60}
  - {series: 'llm_d_epp_request_total{model_name="a"}', values: 0+2000x60}
  - {series: 'llm_d_epp_request_error_total{model_name="a", error_code="400"}', values: 0+500x60}
  - {series: 'llm_d_epp_request_error_total{model_name="a", error_code="client_closed"}', values: 0+500x60}
  - {series: 'llm_d_epp_request_error_total{model_name="a", error_code="500"}', values: 0+10x60}
  - {series: 'llm_d_epp_request_error_total{model_name="a", error_code="saturated"}', values: 0+10x60}
  - {series: 'llm_d_epp_ready_endpoints', values: 2x60}
  - {series: 'warmroute_desired_replicas{model_name="a"}', values: 3x60}
  - {series: 'warmroute_desired_replicas{model_name=""}', values: 1x60}
  - {series: 'warmroute_desired_replicas{model_name="scaled to zero"}', values: 0x60}
  - {series: 'warmroute_model_ready_endpoints{model_name="a"}', values: 2x60}
  - {series: 'warmroute_endpoint_state{model_server_endpoint="s", state="in_service"}', values: 1x60}
  - {series: 'warmroute_endpoint_state{model_server_endpoint="restarted", state="down"}', values: 0x55 1x4}
  - {series: 'warmroute_endpoint_state{model_server_endpoint="idle", state="on_trial"}', values: 1x60}
  - {series: 'warmroute_endpoint_requests_total{model_server_endpoint="s"}', values: 0+1000x60}
  - {series: 'warmroute_endpoint_failures_total{model_server_endpoint="s"}', values: 0+10x60}
  - {series: 'warmroute_endpoint_relative_speed{model_server_endpoint="s"}', values: 0.5x60}
  - {series: 'warmroute_reloads_total{outcome="loaded"}', values: 0+1x60}
  - {series: 'warmroute_reloads_total{outcome="refused"}', values: 1x60}
  - {series: 'warmroute_store_connected', values: 1x60}
  - {series: 'warmroute_paused_sessions{model_name="a"}', values: 0x55 9x1 0x3}
  - {series: 'warmroute_session_turns_total{model_name="a", cache="kept"}', values: 0+80x60}
  - {series: 'warmroute_session_turns_total{model_name="a", cache="lost"}', values: 0+20x60}
  - {series: 'warmroute_session_turns_total{model_name="quiet", cache="lost"}', values: 0+1x60}
  promql_expr_test:
  - expr: &firing count by (alertname, model_name, model_server_endpoint) (ALERTS{alertstate="firing"})
    eval_time: 60m
    exp_samples: []

- name: one model misses its targets while the total looks fine
  interval: 1m
  input_series:
  - {series: 'warmroute_targets_total{model_name="a", outcome="met"}', values: 0+10000x20}
  - {series: 'warmroute_targets_total{model_name="b", outcome="met"}', values: 0+80x20}
  - {series: 'warmroute_targets_total{model_name="b", outcome="missed"}', values: 0+20x20}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteTargetsMissed", model_name="b"}', value: 1}]}

- name: requests fail
  interval: 1m
  input_series:
  - {series: 'llm_d_epp_request_total{model_name="a"}', values: 0+100x20}
  - {series: 'llm_d_epp_request_error_total{model_name="a", error_code="500"}', values: 0+3x20}
  - {series: 'llm_d_epp_request_error_total{model_name="a", error_code="backend_timeout"}', values: 0+3x20}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteRequestsFailing", model_name="a"}', value: 1}]}

- name: requests are refused
  interval: 1m
  input_series:
  - {series: 'llm_d_epp_request_total{model_name="a"}', values: 0+100x20}
  - {series: 'llm_d_epp_request_error_total{model_name="a", error_code="ttl_expired"}', values: 0+30x20}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteRequestsRefused", model_name="a"}', value: 1}]}

- name: one model's servers are unhealthy, and another's have left
  interval: 1m
  input_series:
  - {series: 'warmroute_desired_replicas{model_name="unhealthy"}', values: 2x20}
  - {series: 'warmroute_model_ready_endpoints{model_name="unhealthy"}', values: 0x20}
  - {series: 'warmroute_desired_replicas{model_name="left"}', values: 2x20}
  promql_expr_test:
  - expr: *firing
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="WarmrouteModelHasNoServer", model_name="unhealthy"}', value: 1}
    - {labels: '{alertname="WarmrouteModelHasNoServer", model_name="left"}', value: 1}

- name: a server keeps failing its trials
  interval: 1m
  input_series:
  - {series: 'warmroute_endpoint_state{model_server_endpoint="s", state="ejected"}', values: 1x7 0 1x7 0 1x7}
  - {series: 'warmroute_endpoint_state{model_server_endpoint="s", state="on_trial"}', values: 0x7 1 0x7 1 0x7}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteServerOutOfService", model_server_endpoint="s"}', value: 1}]}

- name: a server fails requests that retries hide from clients
  interval: 1m
  input_series:
  - {series: 'warmroute_endpoint_requests_total{model_server_endpoint="s"}', values: 0+100x20}
  - {series: 'warmroute_endpoint_failures_total{model_server_endpoint="s"}', values: 0+8x20}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteServerFailing", model_server_endpoint="s"}', value: 1}]}

- name: a server aborts its requests when it is scaled away
  interval: 1m
  input_series:
  - {series: warmroute_stop_cuts_total, values: 0x10 4x50}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteServerCutsOnStop"}', value: 1}]}
  - {expr: *firing, eval_time: 50m, exp_samples: []}

- name: a server turns ten times slower
  interval: 1m
  input_series:
  - {series: 'warmroute_endpoint_relative_speed{model_server_endpoint="s"}', values: 1x5 0.1x15}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteServerSlow", model_server_endpoint="s"}', value: 1}]}

- name: a first config is refused, and later a second
  interval: 1m
  input_series:
  - {series: 'warmroute_reloads_total{outcome="refused"}', values: _x10 1x50 2x10}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: &refused [{labels: '{alertname="WarmrouteConfigRefused"}', value: 1}]}
  - {expr: *firing, eval_time: 50m, exp_samples: []}
  - {expr: *firing, eval_time: 70m, exp_samples: *refused}

- name: the teams file is refused for a moment, and later for good
  interval: 30s
  input_series:
  - {series: 'warmroute_file_refused{file="teams"}', values: 1 stale _x18 1x20}
  promql_expr_test:
  - {expr: *firing, eval_time: 2m, exp_samples: []}
  - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="WarmrouteFileRefused"}', value: 1}]}

- name: two workers take turns at pausing one model's sessions, and another's lose their caches
  interval: 1m
  input_series:
  - {series: 'warmroute_paused_sessions{model_name="a", worker="0"}', values: 2x10 0x10}
  - {series: 'warmroute_paused_sessions{model_name="a", worker="1"}', values: 0x10 2x10}
  - {series: 'warmroute_session_turns_total{model_name="b", cache="kept"}', values: 0+10x20}
  - {series: 'warmroute_session_turns_total{model_name="b", cache="lost"}', values: 0+30x20}
  promql_expr_test:
  - expr: *firing
    eval_time: 18m
    exp_samples:
    - {labels: '{alertname="WarmrouteSessionsDoNotFit", model_name="a"}', value: 1}
    - {labels: '{alertname="WarmrouteSessionsDoNotFit", model_name="b"}', value: 1}

- name: the store is lost
  interval: 1m
  input_series:
  - {series: 'warmroute_store_connected{instance="r1"}', values: 1x10 0x10}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteStoreDisconnected"}', value: 1}]}

- name: a router stops
  interval: 1m
  input_series:
  - {series: 'up{job="r", instance="r1"}', values: 1x5 0x15}
  - {series: 'llm_d_epp_info{job="r", instance="r1"}', values: 1x5 stale}
  promql_expr_test:
  - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="WarmrouteRouterDown"}', value: 1}]}
