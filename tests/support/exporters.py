"""The series of healthy servers, under their exporters' names, and faults to put into them.

A series is written "name label=value ...". A + before it makes it a counter, whose level is a rate.
"""

# ruff: noqa: E501 - one exporter or fault a line reads best

import numpy as np

POD = {"namespace": "shop", "pod": "cart-7d9f8b6c4-x2x9q", "job": "kube-state-metrics"}
NODE = "cluster=main name=n1"


def target(job):
    return {"job": job, "instance": "10.0.0.7:9000"}


def statuses(series, ok="2xx", bad="5xx"):
    return {f"+{series} code={ok}": 40, f"+{series} code={bad}": 0}


# The labels of all its series, and their usual levels.
SERVERS = {
    "pgbouncer": (target("pgbouncer"), {"pgbouncer_up": 1, "pgbouncer_config_max_client_connections": 100, "pgbouncer_pools_client_active_connections database=shop user=app": 30, "pgbouncer_pools_client_waiting_connections database=shop user=app": 0, "pgbouncer_pools_client_maxwait_seconds database=shop user=app": 0, "+pgbouncer_stats_totals_queries_pooled_total database=shop": 200, "+pgbouncer_stats_totals_queries_duration_seconds_total database=shop": 1}),
    "spreaker pgbouncer": (target("pgbouncer"), {"pgbouncer_up": 1, "pgbouncer_config_max_client_conn": 100, "pgbouncer_pools_client_active_connections database=shop user=app": 10, "pgbouncer_pools_client_waiting_connections database=shop user=app": 0, "pgbouncer_pools_client_maxwait_seconds database=shop user=app": 0, "+pgbouncer_stats_queries_total database=shop": 200, "+pgbouncer_stats_queries_duration_microseconds_total database=shop": 1e6}),
    "kafka": (target("kafka") | {"consumergroup": "cart"}, {"kafka_consumergroup_lag topic=orders partition=0": 20, "kafka_consumergroup_lag topic=orders partition=1": -1}),
    "kafka-lag-exporter": (target("lag") | {"group": "cart"}, {"kafka_consumergroup_group_lag topic=orders": 20, "kafka_consumergroup_group_max_lag_seconds": 1}),
    "kminion": (target("kminion") | {"group_id": "cart"}, {"kminion_kafka_consumer_group_topic_lag topic_name=orders": 20}),
    "burrow": (target("burrow") | {"consumer_group": "cart"}, {"burrow_kafka_consumer_partition_lag topic=orders": 20}),
    "kafka-collector": (target("otel") | {"group": "cart"}, {"kafka_consumer_group_lag topic=orders": 20}),
    "kafka-clients": (target("cart"), {"kafka_consumer_fetch_manager_records_lag_max topic=orders": 20}),
    "other lag": (target("broker") | {"redpanda_group": "cart"}, {"redpanda_kafka_consumer_group_lag_sum": 20}),
    "kafka-brokers": (target("kafka"), {"kafka_brokers": 3, "kafka_topic_partition_under_replicated_partition topic=orders": 0}),
    "kafka-jmx": (target("kafka"), {"kafka_server_replicamanager_underreplicatedpartitions": 0, "kafka_controller_kafkacontroller_offlinepartitionscount": 0, "+kafka_server_brokertopicmetrics_failedproducerequests_total": 0}),
    "rabbitmq": (target("rabbitmq"), {"rabbitmq_process_resident_memory_bytes": 2e8, "rabbitmq_resident_memory_limit_bytes": 1e9, "rabbitmq_alarms_memory_used_watermark": 0, "rabbitmq_alarms_free_disk_space_watermark": 0, "rabbitmq_queue_messages_ready vhost=/ queue=orders": 3, "+rabbitmq_global_messages_redelivered_total protocol=amqp091": 0, "+rabbitmq_global_messages_received_total protocol=amqp091": 50}),
    "rabbitmq-exporter": (target("rabbitmq"), {"rabbitmq_up": 1, "rabbitmq_running node=a": 1, "rabbitmq_node_mem_used node=a": 2e8, "rabbitmq_node_mem_limit node=a": 1e9, "rabbitmq_queue_messages_unacknowledged queue=orders": 3, "+rabbitmq_queue_messages_redelivered_total queue=orders": 0}),
    "mongodb": (target("mongodb"), {"mongodb_up": 1, "mongodb_ss_connections conn_type=current": 50, "mongodb_ss_connections conn_type=available": 950, "mongodb_ss_connections conn_type=totalCreated": 5000, "mongodb_ss_globalLock_currentQueue count_type=total": 0, "+mongodb_ss_opLatencies_latency op_type=reads": 2e5, "+mongodb_ss_opLatencies_ops op_type=reads": 100, "mongodb_rs_members_optimeDate member_state=PRIMARY": 1e6, "mongodb_rs_members_optimeDate member_state=SECONDARY": 1e6}),
    "old mongodb": (target("mongodb"), {"mongodb_up": 1, "mongodb_connections state=current": 50, "mongodb_connections state=available": 950, "+mongodb_asserts_total type=user": 0.1, "mongodb_global_lock_current_queue type=reader": 0, "mongodb_global_lock_current_queue type=writer": 0, "+mongodb_op_counters_total type=update": 5}),
    "elasticsearch": (target("elasticsearch"), {"elasticsearch_cluster_health_status cluster=main color=red": 0, "elasticsearch_cluster_health_status cluster=main color=yellow": 1, f"elasticsearch_jvm_memory_used_bytes {NODE} area=heap": 5e8, f"elasticsearch_jvm_memory_max_bytes {NODE} area=heap": 1e9, f"elasticsearch_filesystem_data_available_bytes {NODE}": 6e10, f"elasticsearch_filesystem_data_size_bytes {NODE}": 1e11, f"+elasticsearch_thread_pool_rejected_count {NODE} type=write": 0, f"+elasticsearch_indices_search_query_total {NODE}": 100, f"+elasticsearch_indices_search_query_time_seconds {NODE}": 1, "elasticsearch_indices_settings_stats_read_only_indices": 0}),
    "haproxy": (target("haproxy"), {**statuses("haproxy_frontend_http_responses_total proxy=web"), **statuses("haproxy_backend_http_responses_total proxy=cart"), **statuses("haproxy_server_http_responses_total proxy=cart server=a"), "+haproxy_backend_http_responses_total proxy=cart code=other": 1, "haproxy_backend_response_time_average_seconds proxy=cart": 0.05, "haproxy_backend_status proxy=cart state=UP": 1, "haproxy_process_current_connections": 20, "haproxy_process_max_connections": 200}),
    "haproxy-exporter": (target("haproxy"), {"haproxy_up": 1, **statuses("haproxy_frontend_http_responses_total frontend=web"), **statuses("haproxy_backend_http_responses_total backend=cart"), "haproxy_backend_up backend=cart": 1}),
    "kong": (target("kong"), {**statuses("kong_http_requests_total service=cart route=a", 200, 502), **statuses("kong_http_requests_total service=mail route=b", 200, 502), "kong_datastore_reachable": 1}),
    "nginx-vts": (target("nginx"), {**statuses("nginx_vts_server_requests_total host=shop"), **statuses("nginx_vts_server_requests_total host=*"), "+nginx_vts_server_requests_total host=shop code=total": 40, "+nginx_vts_server_request_seconds_total host=shop": 2, **statuses("nginx_vts_upstream_requests_total upstream=cart backend=a"), "+nginx_vts_upstream_response_seconds_total upstream=cart backend=a": 2}),
    "nginx-vts-exporter": (target("nginx"), {**statuses("nginx_server_requests host=shop"), "+nginx_server_requests host=shop code=total": 40, **statuses("nginx_upstream_requests upstream=cart"), "nginx_upstream_responseMsec upstream=cart backend=a": 50}),
    "volumes": ({"namespace": "shop", "job": "kubelet", "persistentvolumeclaim": "data-cart-0"}, {"kubelet_volume_stats_available_bytes": 5e9, "kubelet_volume_stats_capacity_bytes": 1e10, "kubelet_volume_stats_inodes_used": 10, "kubelet_volume_stats_inodes": 1000}),
    "kubeletstats": ({"k8s_pod_name": POD["pod"], "k8s_namespace_name": "shop"}, {"k8s_pod_memory_working_set_bytes": 8e8, "k8s_pod_memory_available_bytes": 2e8, "+k8s_pod_cpu_time_seconds_total": 0.2, "k8s_volume_available_bytes k8s_volume_name=data": 5e9, "k8s_volume_capacity_bytes k8s_volume_name=data": 1e10}),
    "unitless kubeletstats": ({"k8s_pod_name": POD["pod"]}, {"k8s_pod_memory_working_set": 8e8, "+k8s_pod_cpu_time": 0.2}),
    "hostmetrics": ({"host_name": "vm1", "job": "otel"}, {"system_memory_usage_bytes state=used": 2e9, "system_memory_usage_bytes state=free": 6e9, "+system_cpu_time_seconds_total state=idle": 0.8, "+system_cpu_time_seconds_total state=user": 0.2, "system_filesystem_usage_bytes state=used mountpoint=/data": 5e9, "system_filesystem_usage_bytes state=free mountpoint=/data": 5e9}),
    "cadvisor": (POD | {"container": "app"}, {"container_memory_working_set_bytes job=kubelet id=a": 8e8, "kube_pod_container_resource_limits resource=memory": 1e9, "kube_pod_container_resource_limits resource=cpu": 1}),
    "kube-pod-starts": (POD, {"kube_pod_status_phase phase=Pending": 0, "kube_pod_created": 1e9, "kube_pod_status_reason reason=Evicted": 0, "kube_pod_init_container_status_restarts_total": 0, "kube_pod_init_container_status_waiting_reason reason=CrashLoopBackOff": 0}),
    "kube-statefulsets": ({"statefulset": "cart"}, {"kube_statefulset_status_replicas_ready": 3, "kube_statefulset_replicas": 3}),
    "kube-daemonsets": ({"daemonset": "cart"}, {"kube_daemonset_status_number_ready": 9, "kube_daemonset_status_desired_number_scheduled": 9}),
    "kube-nodes": ({"node": "vm1"}, {"kube_node_status_condition condition=Ready status=true": 1, "kube_node_status_condition condition=DiskPressure status=true": 0}),
    "jdbc": (target("cart"), {"jdbc_connections_active name=main": 2, "jdbc_connections_max name=main": 20}),
    "nodejs": (target("cart"), {"nodejs_eventloop_lag_p99_seconds": 0.01}),
    "dotnet": (target("cart"), {"dotnet_process_memory_working_set_bytes": 2e8, "dotnet_thread_pool_queue_length_total": 0}),
    "jvm-client": (target("cart"), {"+jvm_gc_collection_seconds_sum gc=ZGC~Cycles": 0.01, "+jvm_gc_collection_seconds_sum gc=ZGC~Pauses": 0.0001}),
}  # fmt: skip

# The server, the service and signal at fault, the level that it reaches, and what changes.
# A change is to each series whose text contains the key.
FAULTS = {
    "pgbouncer/down": ("pgbouncer", "pgbouncer", "crash", 1, {"_up": 0}),
    "pgbouncer/waiting": ("pgbouncer", "pgbouncer", "connection-pool", 40, {"client_waiting": 40}),
    "pgbouncer/full": ("pgbouncer", "pgbouncer", "connection-pool", 1, {"client_active": 100}),
    "pgbouncer/slow": ("pgbouncer", "pgbouncer", "latency", 0.5, {"duration": 100}),
    "pgbouncer/spreaker full": ("spreaker pgbouncer", "pgbouncer", "connection-pool", 1, {"client_active": 100}),
    "pgbouncer/spreaker slow": ("spreaker pgbouncer", "pgbouncer", "latency", 0.5, {"duration": 1e8}),
    "kafka/unknown partition": ("kafka", "cart", "queue-lag", 5e4, {"partition=0": 5e4}),
    "kafka-lag-exporter": ("kafka-lag-exporter", "cart", "queue-lag", 5e4, {"group_lag": 5e4}),
    "kminion": ("kminion", "cart", "queue-lag", 5e4, {"lag": 5e4}),
    "burrow": ("burrow", "cart", "queue-lag", 5e4, {"lag": 5e4}),
    "kafka-collector": ("kafka-collector", "cart", "queue-lag", 5e4, {"lag": 5e4}),
    "kafka-clients": ("kafka-clients", "cart", "queue-lag", 5e4, {"lag": 5e4}),
    "lag in no family": ("other lag", "cart", "queue-lag", 5e4, {"lag": 5e4}),
    "kafka-brokers": ("kafka-brokers", "kafka", "queue-lag", 12, {"under_replicated": 12}),
    "kafka-jmx": ("kafka-jmx", "kafka", "crash", 4, {"offline": 4}),
    "rabbitmq/backlog": ("rabbitmq", "rabbitmq", "queue-lag", 9000, {"ready": 9000}),
    "rabbitmq/memory": ("rabbitmq", "rabbitmq", "memory", 1, {"process_resident": 1e9, "alarms_memory": 1}),
    "rabbitmq/disk": ("rabbitmq", "rabbitmq", "disk", 1, {"alarms_free_disk": 1}),
    "rabbitmq/redeliveries": ("rabbitmq", "rabbitmq", "errors", 30, {"redelivered": 30}),
    "rabbitmq-exporter/down": ("rabbitmq-exporter", "rabbitmq", "crash", 1, {"_up": 0}),
    "rabbitmq-exporter/stuck": ("rabbitmq-exporter", "rabbitmq", "queue-lag", 5000, {"unack": 5000}),
    "mongodb/connections": ("mongodb", "mongodb", "connection-pool", 0.99, {"=current": 990, "=available": 10}),
    "mongodb/locks": ("mongodb", "mongodb", "locks", 80, {"currentQueue": 80}),
    "mongodb/slow": ("mongodb", "mongodb", "latency", 0.4, {"Latencies_latency": 4e7}),
    "mongodb/replica": ("mongodb", "mongodb", "queue-lag", 600, {"SECONDARY": 4e5}),
    "mongodb/old names": ("old mongodb", "mongodb", "connection-pool", 0.99, {"=current": 990, "=available": 10}),
    "mongodb/fsyncLock": ("old mongodb", "mongodb", "locks", 129, {"type=writer": 129}),
    "elasticsearch/red": ("elasticsearch", "elasticsearch", "crash", 1, {"=red": 1, "=yellow": 0}),
    "elasticsearch/heap": ("elasticsearch", "elasticsearch", "memory", 0.98, {"memory_used": 9.8e8}),
    "elasticsearch/disk": ("elasticsearch", "elasticsearch", "disk", 0.96, {"available": 4e9}),
    "elasticsearch/rejections": ("elasticsearch", "elasticsearch", "errors", 300, {"rejected": 5}),
    "elasticsearch-settings": ("elasticsearch", "elasticsearch", "disk", 7, {"read_only": 7}),
    "elasticsearch/slow": ("elasticsearch", "elasticsearch", "latency", 0.9, {"query_time": 90}),
    "haproxy": ("haproxy", "haproxy", "connection-pool", 1, {"current_connections": 200}),
    "haproxy-backends/errors": ("haproxy", "cart", "errors", 10 / 41, {"2xx": 30, "5xx": 10}),
    "haproxy-backends/slow": ("haproxy", "cart", "latency", 2, {"response_time": 2}),
    "haproxy-backends/down": ("haproxy-exporter", "cart", "crash", 1, {"backend_up": 0, "2xx": 0, "5xx": 40}),
    "haproxy-exporter": ("haproxy-exporter", "haproxy", "crash", 1, {"haproxy_up": 0}),
    "kong": ("kong", "kong", "crash", 1, {"datastore": 0}),
    "kong-services": ("kong", "cart", "errors", 0.25, {"a code=200": 30, "a code=502": 10}),
    "nginx-vts": ("nginx-vts", "nginx", "errors", 0.2, {"shop code=5xx": 10, "* code=5xx": 10}),
    "nginx-vts-upstreams": ("nginx-vts", "cart", "latency", 1, {"seconds_total": 40}),
    "nginx-vts-exporter": ("nginx-vts-exporter", "nginx", "errors", 0.2, {"shop code=5xx": 10}),
    "nginx-vts-exporter-upstreams": ("nginx-vts-exporter", "cart", "latency", 1, {"Msec": 1000}),
    "volumes/bytes": ("volumes", "cart", "disk", 0.99, {"available": 1e8}),
    "volumes/inodes": ("volumes", "cart", "disk", 1, {"inodes_used": 1000}),
    "kubeletstats/memory": ("kubeletstats", "cart", "memory", 0.99, {"working_set": 9.9e8, "memory_available": 1e7}),
    "kubeletstats/volume": ("kubeletstats", "cart", "disk", 0.99, {"volume_available": 1e8}),
    "kubeletstats/no units": ("unitless kubeletstats", "cart", "cpu", 3, {"cpu": 3}),
    "hostmetrics/memory": ("hostmetrics", "vm1", "memory", 0.975, {"memory_usage_bytes state=used": 7.8e9, "memory_usage_bytes state=free": 2e8}),
    "hostmetrics/cpu": ("hostmetrics", "vm1", "cpu", 0.98, {"idle": 0.02, "user": 0.98}),
    "hostmetrics/disk": ("hostmetrics", "vm1", "disk", 0.99, {"used mount": 9.9e9, "free mount": 1e8}),
    "cadvisor/limit elsewhere": ("cadvisor", "cart", "memory", 0.99, {"working_set": 9.9e8}),
    "kube-pod-starts/pending": ("kube-pod-starts", "cart", "crash", 1, {"Pending": 1}),
    "kube-pod-starts/init": ("kube-pod-starts", "cart", "crash", 1, {"CrashLoop": 1}),
    "kube-pod-starts/evicted": ("kube-pod-starts", "cart", "crash", 1, {"Evicted": 1}),
    "kube-statefulsets": ("kube-statefulsets", "cart", "crash", 1, {"ready": 0}),
    "kube-daemonsets": ("kube-daemonsets", "cart", "crash", 1, {"ready": 0}),
    "kube-nodes/not ready": ("kube-nodes", "vm1", "crash", 1, {"Ready": 0}),
    "kube-nodes/disk": ("kube-nodes", "vm1", "disk", 1, {"DiskPressure": 1}),
    "jdbc": ("jdbc", "cart", "connection-pool", 1, {"active": 20}),
    "nodejs": ("nodejs", "cart", "queue-lag", 2, {"lag": 2}),
    "dotnet": ("dotnet", "cart", "queue-lag", 900, {"queue": 900}),
    "jvm-client/cycles": ("jvm-client", "cart", "memory", 0.7, {"Cycles": 0.3, "Pauses": 0.7}),
}  # fmt: skip


def write_server(server, changes, out, step):
    shared, levels = SERVERS[server]
    for text, usual in levels.items():
        name, *pairs = text.split()
        labels = shared | dict(pair.replace("~", " ").split("=") for pair in pairs)
        faulty = next((level for key, level in changes.items() if key in text), usual)
        values = step(usual, faulty)
        # These exporters write a counter even while it is zero.
        values = np.cumsum(values) * out.step if name[0] == "+" else values
        out.gauge(name.lstrip("+"), labels, values)
