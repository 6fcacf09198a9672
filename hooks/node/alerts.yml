groups:
  - name: cpusetctl
    rules:
      - alert: CpusetctlFindings
        expr: cpusetctl_findings > 0
        # This is longer than the reconcile timer's period, so reconcile gets a chance to repair first.
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: the server and the kernel disagree ({{ $labels.kind }})"
          description: Run cpusetctl audit on the node for the jobs and the cure.
      - alert: CpusetctlOomKills
        expr: increase(cpusetctl_oom_kills_total[1h]) > 0
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }}: the kernel has killed jobs' processes for memory"
          description: journalctl -t cpusetctl on the node has each job and the cause, once it has ended.
      - alert: CpusetctlBlind
        expr: cpusetctl_audit_success == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} can't ask the PBS server, so nothing is being checked"
          description: Run cpusetctl doctor on the node.
      - alert: CpusetctlInvalidSettings
        expr: cpusetctl_settings_valid == 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has invalid settings, and starts no job"
          description: Run cpusetctl config on the node.
      - alert: CpusetctlStale
        expr: time() - node_textfile_mtime_seconds{file=~".*cpusetctl.prom"} > 1800
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }}: cpusetctl metrics has written nothing for half an hour"
          description: Run cpusetctl doctor on the node, and see that its cron job or timer runs.
