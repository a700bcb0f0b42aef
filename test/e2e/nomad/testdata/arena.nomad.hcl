# Three copies on two nodes: one port is forwarded, and two lie in ranges with
# addresses of their own.
variable "app" {}
variable "consul" {}
variable "release" { default = "1" }

job "arena" {
  group "arena" {
    count = 3
    update {
      canary           = 1
      max_parallel     = 3
      health_check     = "task_states"
      min_healthy_time = "100ms"
    }
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      delay          = "5s"
      delay_function = "constant"
      unlimited      = true
    }
    meta {
      berth_port_play                = "range=game,allow=10.1.0.50"
      berth_port_admin               = "range=tools,allow=10.3.0.50"
      berth_port_connect-proxy-arena = "range=mesh"
    }
    network {
      mode = "bridge"
      port "play" { to = 8080 }
      port "admin" { to = 8081 }
    }
    service {
      name = "arena"
      port = "play"
      tags = ["traefik.enable=true", "traefik.http.routers.arena.rule=Host(`${NOMAD_JOB_NAME}.example.com`)"]
      connect {
        sidecar_service {}
        sidecar_task {
          driver = "raw_exec"
          config {
            command = var.app
            args    = ["serve", "${NOMAD_PORT_connect_proxy_arena}"]
          }
        }
      }
    }
    task "arena" {
      driver = "raw_exec"
      env { RELEASE = var.release }
      config {
        command = var.app
        args    = ["serve", "8080", "8081"]
      }
    }
  }
}
