# Two meshed services, of which the dashboard asks for sidecar port 21111.
# Consul's built-in proxy stands in for Envoy.
variable "app" {}
variable "consul" {}

job "count-dash" {
  update {
    health_check     = "task_states"
    min_healthy_time = "100ms"
  }

  group "count-api" {
    network {
      mode = "bridge"
      port "http" { to = -1 }
    }
    service {
      name = "counting"
      port = "9001"
      connect {
        sidecar_service {
          proxy {}
        }
        sidecar_task {
          driver = "raw_exec"
          config {
            command = var.consul
            args = [
              "connect", "proxy", "-http-addr=${attr.unique.network.ip-address}:8500", "-service=counting",
              "-service-addr=127.0.0.1:9001", "-listen=0.0.0.0:${NOMAD_PORT_connect_proxy_counting}",
            ]
          }
        }
      }
      check {
        type     = "http"
        port     = "http"
        path     = "/health"
        expose   = true
        interval = "1s"
        timeout  = "1s"
      }
    }
    task "counting" {
      driver = "raw_exec"
      config {
        command = var.app
        args    = ["serve", "9001", "${NOMAD_PORT_http}"]
      }
    }
  }

  group "dashboard" {
    network {
      mode = "bridge"
      port "http" {
        host_network = "private"
        static       = 9002
        to           = 9002
      }
    }
    service {
      name = "dashboard"
      port = "http"
      connect {
        sidecar_service {
          port = "21111"
          proxy {
            upstreams {
              destination_name = "counting"
              local_bind_port  = 5000
            }
          }
        }
        sidecar_task {
          driver = "raw_exec"
          config {
            command = "/bin/sh"
            args = ["-c", join(" ", [
              "exec", var.consul, "connect proxy -http-addr=${attr.unique.network.ip-address}:8500 -service=dashboard -service-addr=127.0.0.1:9002",
              "-listen=0.0.0.0:$(printenv NOMAD_PORT_connect_proxy_dashboard || printenv NOMAD_PORT_21111)",
            ])]
          }
        }
      }
      check {
        type     = "http"
        port     = "http"
        path     = "/health"
        interval = "1s"
        timeout  = "1s"
      }
    }
    task "dashboard" {
      driver = "raw_exec"
      config {
        command = var.app
        args    = ["serve", "9002"]
      }
    }
  }
}
