groups:
  - name: pdfsm
    rules:
      - alert: PdfsmRankUnhealthy
        expr: pdfsm_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails every request, or cannot be found. Its /health and log say why."
      - alert: PdfsmPagesUnsafe
        expr: pdfsm_failures_total{reason=~"fence_failed|checksum_mismatch"} > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} had a {{ $labels.reason }}. Restart it."
      - alert: PdfsmRequestsFail
        expr: >-
          sum by (instance) (rate(pdfsm_failures_total{reason!~"aborted|peer_aborted|closed"}[5m]))
          > 0.01 * sum by (instance) (rate(pdfsm_requests_ended_total[5m]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of transfers fail on {{ $labels.instance }}. Run pdfsm doctor against its peer."
      - alert: PdfsmLinksFlap
        expr: sum by (instance) (increase(pdfsm_peers_lost_total[15m])) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps losing peers."
      - alert: PdfsmRequestWaits
        expr: pdfsm_oldest_request_seconds > 300
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A request has waited 5 minutes on {{ $labels.instance }}."
      # Leave this one out if you have no RDMA.
      - alert: PdfsmFellBackToTcp
        expr: sum by (instance) (pdfsm_peers{carrier="TCP"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} moves KV over TCP. Its log says why, where it links to the peer."
      - alert: PdfsmSecretsDiffer
        expr: rate(pdfsm_dropped_messages_total{kind=~"unauthenticated|version"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Something with another secret or release talks to {{ $labels.instance }}."
