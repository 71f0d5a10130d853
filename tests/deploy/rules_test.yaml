# promtool test rules tests/deploy/rules_test.yaml
# Each `firing` check lists every alert that fires then, so it also holds all others quiet.
rule_files: [../../deploy/helm/rankwatch/files/rules.yaml]
evaluation_interval: 1m
group_eval_order: [rankwatch-anomalies, rankwatch-fleet, rankwatch-services, rankwatch-health]

tests:
  - name: a costly straggler pages once, whatever happens to its culprits, cause, severity and processor
    interval: 1m
    input_series:
      - &processor {series: 'rankwatch_processor_batches_total{outcome="processed"}', values: 0+60x400}
      - series: rankwatch_anomaly_open{id="a1", workload="lab/llama", job_id="j", namespace="lab", kind="straggler", severity="critical", silenced="false", cause="unknown", rank="3", node="n1", instance="p1"}
        values: 1 1 stale
      - series: rankwatch_anomaly_open{id="a1", workload="lab/llama", job_id="j", namespace="lab", kind="straggler", severity="critical", silenced="false", cause="gpu_thermal", rank="3", node="n1", instance="p2"}
        values: _ _ _ 1 1 stale _x4 1 1 stale
      - series: rankwatch_anomaly_open{id="a1", workload="lab/llama", job_id="j", namespace="lab", kind="straggler", severity="critical", silenced="false", cause="gpu_thermal", rank="4", node="n1", instance="p2"}
        values: _ _ _ 1 1 stale
      - series: rankwatch_anomaly_open{id="a1", workload="lab/llama", job_id="j", namespace="lab", kind="straggler", severity="warning", silenced="false", cause="gpu_thermal", rank="3", node="n1", instance="p2"}
        values: _x5 1 1 stale
      - {series: 'rankwatch_anomaly_job_slowdown_ratio{id="a1"}', values: 0.4x12}
    alert_rule_test:
      - eval_time: 4m
        alertname: RankwatchCostlyStraggler
        exp_alerts:
          - exp_labels: {id: a1, workload: lab/llama, job_id: j, namespace: lab, kind: straggler, severity: critical}
            exp_annotations:
              summary: A straggler holds back lab/llama, which runs 40% slower.
              description: "Rank 3 on n1, cause gpu_thermal. Rank 4 on n1, cause gpu_thermal. "
              console_url: http://127.0.0.1:7418/anomalies/a1
              runbook_url: docs/runbooks.md#rankwatchcostlystraggler
      - {eval_time: 6m, alertname: RankwatchStraggler}
      - {eval_time: 28m, alertname: RankwatchCostlyStraggler}
    promql_expr_test:
      # One series, with no gap in its 21 minutes.
      - expr: sum by (alertname) (count_over_time(ALERTS[1h]))
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RankwatchCostlyStraggler"}', value: 21}]
      - expr: count(count_over_time(ALERTS[1h]))
        eval_time: 40m
        exp_samples: [{labels: '{}', value: 1}]

  - name: at its worst, only four kinds page
    interval: 1m
    input_series:
      - *processor
      - {series: 'rankwatch_anomaly_open{id="1", job_id="1", kind="hang", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="2", job_id="2", kind="gpu_fault", severity="critical", silenced="false", node="n"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="3", job_id="3", kind="memory_growth", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="4", job_id="4", kind="straggler", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="5", job_id="5", kind="slowdown", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="6", job_id="6", kind="network_fault", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="7", job_id="7", kind="imbalance", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="9", job_id="9", kind="crash", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="a", job_id="a", kind="divergence", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="8", job_id="8", kind="from_a_newer_release", severity="critical", silenced="false"}', values: 1x5}
    promql_expr_test:
      - expr: &firing count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="RankwatchHang", severity="critical"}', value: 1}
          - {labels: '{alertname="RankwatchGpuFault", severity="critical"}', value: 1}
          - {labels: '{alertname="RankwatchOutOfMemorySoon", severity="critical"}', value: 1}
          - {labels: '{alertname="RankwatchCostlyStraggler", severity="critical"}', value: 1}
          - {labels: '{alertname="RankwatchSlowdown", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchNetworkFault", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchImbalance", severity="info"}', value: 1}
          - {labels: '{alertname="RankwatchCrash", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchDivergence", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchOtherAnomaly", severity="warning"}', value: 1}

  - name: a job that keeps crashing pages, and one that is preempted as often does not
    interval: 1m
    input_series:
      - *processor
      - {series: 'rankwatch_anomaly_open{id="1", job_id="1", kind="crash", severity="critical", silenced="false"}', values: 1x9}
      - {series: 'rankwatch_job_restarts_total{job_id="1"}', values: 5 5 stale 6 6 stale 7 7 8 8}
      - {series: 'rankwatch_job_restarts_total{job_id="2"}', values: 0+1x9}
    alert_rule_test:
      - {eval_time: 7m, alertname: RankwatchCrashLoop}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="RankwatchCrash", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchCrashLoop", severity="critical"}', value: 1}

  - name: warnings are tickets
    interval: 1m
    input_series:
      - *processor
      - {series: 'rankwatch_anomaly_open{id="1", job_id="1", kind="hang", severity="warning", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="2", job_id="2", kind="gpu_fault", severity="warning", silenced="false", node="n"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="3", job_id="3", kind="memory_growth", severity="warning", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="4", job_id="4", kind="straggler", severity="warning", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="5", job_id="5", kind="straggler", severity="info", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="6", job_id="6", kind="slowdown", severity="info", silenced="false"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="RankwatchStall", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchGpuErrors", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchMemoryGrowth", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchStraggler", severity="warning"}', value: 1}

  - name: silenced anomalies do not alert
    interval: 1m
    input_series:
      - {series: 'rankwatch_anomaly_open{id="1", job_id="1", kind="hang", severity="critical", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="2", job_id="2", kind="gpu_fault", severity="critical", silenced="true", node="n"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="3", job_id="3", kind="memory_growth", severity="critical", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="4", job_id="4", kind="straggler", severity="critical", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="5", job_id="5", kind="slowdown", severity="warning", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="6", job_id="6", kind="network_fault", severity="warning", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="7", job_id="7", kind="imbalance", severity="warning", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="8", job_id="8", kind="hang", severity="warning", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="9", job_id="9", kind="gpu_fault", severity="warning", silenced="true", node="m"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="a", job_id="a", kind="memory_growth", severity="warning", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="b", job_id="b", kind="straggler", severity="warning", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="c", job_id="c", kind="crash", severity="critical", silenced="true"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="d", job_id="d", kind="divergence", severity="critical", silenced="true"}', values: 1x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: RankwatchHang}
      - {eval_time: 1m, alertname: RankwatchStall}
      - {eval_time: 1m, alertname: RankwatchGpuFault}
      - {eval_time: 1m, alertname: RankwatchGpuErrors}
      - {eval_time: 1m, alertname: RankwatchOutOfMemorySoon}
      - {eval_time: 1m, alertname: RankwatchMemoryGrowth}
      - {eval_time: 1m, alertname: RankwatchCostlyStraggler}
      - {eval_time: 1m, alertname: RankwatchStraggler}
      - {eval_time: 1m, alertname: RankwatchSlowdown}
      - {eval_time: 1m, alertname: RankwatchNetworkFault}
      - {eval_time: 1m, alertname: RankwatchImbalance}
      - {eval_time: 1m, alertname: RankwatchCrash}
      - {eval_time: 1m, alertname: RankwatchDivergence}
      - {eval_time: 1m, alertname: RankwatchOtherAnomaly}

  - name: a silence ends an alert at once, and recovery under the silence does not bring it back
    interval: 1m
    input_series:
      - *processor
      - {series: 'rankwatch_anomaly_open{id="1", job_id="1", kind="hang", severity="critical", silenced="false"}', values: 1 1 stale}
      - {series: 'rankwatch_anomaly_open{id="1", job_id="1", kind="hang", severity="critical", silenced="true"}', values: _ _ 1 1 stale}
    alert_rule_test:
      - {eval_time: 2m, alertname: RankwatchHang}
      - {eval_time: 6m, alertname: RankwatchHang}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: [{labels: '{alertname="RankwatchHang", severity="critical"}', value: 1}]}

  - name: a lost GPU pages once, though it has a record for its node and for each job, and hangs one of them
    interval: 1m
    input_series:
      - *processor
      - {series: 'rankwatch_anomaly_open{id="1", kind="gpu_fault", cause="gpu_lost", severity="critical", silenced="false", node="n 1"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="2", job_id="j", kind="gpu_fault", cause="gpu_lost", severity="critical", silenced="false", node="n 1"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="3", job_id="j", kind="hang", severity="critical", silenced="false"}', values: _ 1x4}
    alert_rule_test:
      - eval_time: 3m
        alertname: RankwatchGpuFault
        exp_alerts:
          - exp_labels: {node: n 1, kind: gpu_fault, severity: critical}
            exp_annotations:
              summary: A GPU of n 1 reports a fault.
              description: "No one rank on n 1, cause gpu_lost. "
              console_url: http://127.0.0.1:7418/nodes/n%201
              runbook_url: docs/runbooks.md#rankwatchgpufault
      - {eval_time: 3m, alertname: RankwatchHang}

  - name: a leak that shows in two pools pages once
    interval: 1m
    input_series:
      - {series: 'rankwatch_anomaly_open{id="1", workload="w", job_id="j", kind="memory_growth", cause="unknown", rank="0", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_open{id="2", workload="w", job_id="j", kind="memory_growth", cause="unknown", rank="0", severity="critical", silenced="false"}', values: 1x5}
      - {series: 'rankwatch_anomaly_time_to_oom_s{id="1", job_id="j"}', values: 1800x5}
      - {series: 'rankwatch_anomaly_time_to_oom_s{id="2", job_id="j"}', values: 600x5}
    alert_rule_test:
      - eval_time: 1m
        alertname: RankwatchOutOfMemorySoon
        exp_alerts:
          - exp_labels: {workload: w, job_id: j, kind: memory_growth, severity: critical}
            exp_annotations:
              summary: The memory of w keeps growing, and runs out in 10m 0s.
              description: "Rank 0, cause unknown. "
              console_url: http://127.0.0.1:7418/jobs/j
              runbook_url: docs/runbooks.md#rankwatchoutofmemorysoon

  - name: a fleet in trouble
    interval: 1m
    input_series:
      - {series: 'rankwatch_node_jobs_harmed{node="n"}', values: 3x120}
      - {series: 'rankwatch_rank_gpu_utilization_ratio{job_id="j", rank="0"}', values: 0.05x120}
      - {series: 'rankwatch_service_requests_total{service="chat"}', values: 0+600x120}
      - {series: 'rankwatch_service_errors_total{service="chat"}', values: 0+60x120}
      - {series: 'rankwatch_service_latency_s{service="chat", quantile="0.99"}', values: 0.2x90 0.9x30}
      - {series: 'rankwatch_node_data_age_s{node="n"}', values: 0+60x120}
      - {series: 'rankwatch_job_state{job_id="j", state="unmeasured"}', values: 1x120}
      - {series: 'rankwatch_job_ranks{job_id="j"}', values: 8x120}
      - {series: 'rankwatch_job_state{job_id="k", state="no_data"}', values: 1x120}
      - {series: 'rankwatch_collector_state{node="n", collector="nvml", state="failed"}', values: 1x120}
      - {series: 'rankwatch_collector_state{node="n", collector="kubernetes", state="degraded"}', values: 1x120}
      - {series: 'rankwatch_follower_lag_messages{follower="influx"}', values: 0+100x120}
      - {series: 'rankwatch_gateway_batches_total{outcome="deferred"}', values: 0+10x120}
      - {series: 'rankwatch_agent_dropped_batches_total{node="n"}', values: 0+1x120}
      - {series: rankwatch_webhook_failing, values: 1x120}
      - {series: 'up{job="rankwatch", component="processor"}', values: 0x120}
    alert_rule_test:
      - eval_time: 110m
        alertname: RankwatchRequestLatency
        exp_alerts:
          - exp_labels: {service: chat, severity: warning}
            exp_annotations:
              summary: The slowest 1% of the requests to chat take 900ms, over twice the usual.
              console_url: http://127.0.0.1:7418/services?service=chat
              runbook_url: docs/runbooks.md#rankwatchrequestlatency
    promql_expr_test:
      - expr: *firing
        eval_time: 110m
        exp_samples:
          - {labels: '{alertname="RankwatchRepeatOffenderNode", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchGpusUnderused", severity="info"}', value: 1}
          - {labels: '{alertname="RankwatchRequestLatency", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchRequestErrors", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchAgentSilent", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchJobNotMeasured", severity="warning"}', value: 2}
          - {labels: '{alertname="RankwatchCollectorFailing", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchMistypedAnnotation", severity="info"}', value: 1}
          - {labels: '{alertname="RankwatchFollowerLag", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchGatewayCannotStore", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchDataDropped", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchWebhookFailing", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchServiceDown", severity="warning"}', value: 1}
          - {labels: '{alertname="RankwatchNoProcessor", severity="warning"}', value: 1}

  - name: a pipeline that is behind alerts once, and not for every node
    interval: 1m
    input_series:
      - *processor
      - {series: rankwatch_processor_lag_s, values: 300x10}
      - {series: 'rankwatch_node_data_age_s{node="n"}', values: 300x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="RankwatchProcessorLag", severity="warning"}', value: 1}]}

  - name: an ordinary day, with its near misses
    interval: 1m
    input_series:
      - *processor
      - {series: 'rankwatch_node_jobs_harmed{node="n"}', values: 2x120}
      # A long checkpoint.
      - {series: 'rankwatch_rank_gpu_utilization_ratio{job_id="j", rank="0"}', values: 0.9x80 0x40}
      - {series: 'rankwatch_service_requests_total{service="chat"}', values: 0+600x120}
      - {series: 'rankwatch_service_errors_total{service="chat"}', values: 0+6x120}
      - {series: 'rankwatch_service_latency_s{service="chat", quantile="0.99"}', values: 0.2x90 0.35x15 2x5}
      # Too few requests to judge by.
      - {series: 'rankwatch_service_requests_total{service="rare"}', values: 0+1x120}
      - {series: 'rankwatch_service_errors_total{service="rare"}', values: 0+1x120}
      - {series: 'rankwatch_service_latency_s{service="rare", quantile="0.99"}', values: 0.2x90 5x30}
      # A reboot.
      - {series: 'rankwatch_node_data_age_s{node="n"}', values: 2x105 60+60x4}
      # A server with two workers, and a job that is starting.
      - {series: 'rankwatch_job_state{job_id="j", state="unmeasured"}', values: 1x120}
      - {series: 'rankwatch_job_ranks_reporting{job_id="j"}', values: 2x120}
      - {series: 'rankwatch_job_state{job_id="k", state="partial"}', values: _x100 1x20}
      - {series: 'rankwatch_collector_state{node="n", collector="infiniband", state="unavailable"}', values: 1x120}
      - {series: 'rankwatch_collector_state{node="n", collector="scheduler", state="degraded"}', values: 1x120}
      - {series: rankwatch_processor_lag_s, values: 0x107 200x3}
      - {series: 'rankwatch_follower_lag_messages{follower="influx"}', values: 0x102 9000x8}
      - {series: 'rankwatch_gateway_batches_total{outcome="deferred"}', values: 0x105 50x15}
      - {series: 'rankwatch_agent_dropped_batches_total{node="n"}', values: 0x96 7x24}
      - {series: rankwatch_webhook_failing, values: 0x105 1x15}
      - {series: 'up{job="rankwatch", component="console"}', values: 1x107 0x3}
      - {series: 'up{job="another"}', values: 0x120}
    alert_rule_test:
      - {eval_time: 110m, alertname: RankwatchRepeatOffenderNode}
      - {eval_time: 110m, alertname: RankwatchGpusUnderused}
      - {eval_time: 110m, alertname: RankwatchRequestLatency}
      - {eval_time: 110m, alertname: RankwatchRequestErrors}
      - {eval_time: 110m, alertname: RankwatchAgentSilent}
      - {eval_time: 110m, alertname: RankwatchJobNotMeasured}
      - {eval_time: 110m, alertname: RankwatchCollectorFailing}
      - {eval_time: 110m, alertname: RankwatchMistypedAnnotation}
      - {eval_time: 110m, alertname: RankwatchProcessorLag}
      - {eval_time: 110m, alertname: RankwatchFollowerLag}
      - {eval_time: 110m, alertname: RankwatchGatewayCannotStore}
      - {eval_time: 110m, alertname: RankwatchDataDropped}
      - {eval_time: 110m, alertname: RankwatchWebhookFailing}
      - {eval_time: 110m, alertname: RankwatchServiceDown}
      - {eval_time: 110m, alertname: RankwatchNoProcessor}
