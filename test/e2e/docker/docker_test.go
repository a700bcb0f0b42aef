//go:build e2e && linux

package docker_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

const ranges = `ranges:
  - {name: game, ports: 7000-7099, allow: [any], managedBy: docker}
  - {name: tools, ports: 7100-7199, allow: [10.1.0.0/24, "fd01::/64"]}
`

// The steps share one engine, which takes seconds to start.
func TestBerthFollowsDocker(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges)
	engine := s.startDocker("--live-restore")
	s.image("echo", 80)
	s.sh("docker run -d --name early -p 7150:80 -p 7150:80/udp echo")
	s.reaches(s.outside, "tcp 198.51.100.1:7150", "tcp [2001:db8::1]:7150")
	const flags = "--docker --second-address fd01::1"
	up := s.up(flags)

	t.Log("a container that was there first is guarded at once, also behind the userland proxy")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7150", "tcp [2001:db8::1]:7150", "udp 198.51.100.1:7150")
	s.reaches(s.office, "tcp 10.1.0.1:7150", "tcp [fd01::1]:7150", "udp 10.1.0.1:7150")
	if strings.Contains(up.Output(), "NOT closing") {
		t.Error("the proxy's listeners held the range back")
	}

	t.Log("a port on [::] alone is published where it answers, and guarded")
	s.sh("docker run -d --name six -p [::]:7152:80 echo")
	s.await("berth services six", `six +tcp-80 +tcp +\[fd01::1\]:7152`)
	s.reaches(s.office, "tcp [fd01::1]:7152")
	s.isKeptFrom(s.office, "tcp 10.1.0.1:7152")
	s.isKeptFrom(s.outside, "tcp [2001:db8::1]:7152")
	s.sh("docker rm -f six")

	t.Log("Docker's range is closed until a container claims a port, also on the host's network")
	stranger := s.start("./echo 7099")
	s.reaches(s.host, "tcp 127.0.0.1:7099")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7099")
	stranger.end("KILL")
	s.sh("docker run -d --name onhost --network host --expose 7099 echo 7099")
	s.reaches(s.outside, "tcp 198.51.100.1:7099")

	t.Log("a container is published while it is healthy")
	s.write("compose.yaml", `services:
  web:
    image: echo
    ports: ["7151:80"]
    volumes: [".:/shop"]
    labels: {traefik.enable: "true", traefik.http.services.web.loadbalancer.server.port: "80"}
    healthcheck: {test: [CMD, /echo, check, /shop/healthy], interval: 300ms, retries: 1}
`)
	s.installCompose()
	s.sh("docker compose up -d")
	s.await("berth claims --service web.shop", "7151/tcp .*not ready")
	s.write("healthy", "")
	s.await("curl -s http://127.0.0.1:4780/v1/traefik", "http://10.1.0.1:7151")
	s.sh("rm healthy")
	s.await("berth claims --service web.shop", "7151/tcp .*not ready")
	s.sh("docker compose kill")
	s.await("berth claims --service web.shop | wc -l", "^1\n")

	t.Log("a clash and a port in no range are reported")
	s.sh("berth claim mine --port p,host=7160; docker run -d --name odd -p 7160:80 -p 9000:80 echo")
	up.Await("container=odd .*clash: .*granted to mine")
	up.Await("container=odd .*add the range {name: odd, ports: '9000'")
	s.await("berth doctor || true", `(?s)port_in_no_range.*port_clash`)
	s.await("berth claims --search mine", "7160/tcp .*clash: container docker.odd.shop")
	s.sh("berth release mine")

	t.Log("nothing is freed while Docker is away, and what ended meanwhile is freed after")
	pid := strings.TrimSpace(s.sh("docker inspect --format '{{.State.Pid}}' odd"))
	engine.end("TERM")
	up.Await("asking Docker")
	s.sh("kill -KILL " + pid)
	s.await("berth claims", `(?s)docker.early.*docker.odd`)
	s.reaches(s.office, "tcp 10.1.0.1:7150")
	s.startDocker("--live-restore")
	s.await("berth claims | cut -d' ' -f1 | uniq | xargs", "^CLAIM docker.early.shop docker.onhost.shop\n")

	t.Log("what changed while Berth was away is mended")
	up.end("KILL")
	s.sh("docker rm -f onhost; docker run -d --name late -p 7001:80 echo")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7001")
	up = s.up(flags)
	s.reaches(s.outside, "tcp 198.51.100.1:7001")
	s.await("berth claims | cut -d' ' -f1 | uniq | xargs", "^CLAIM docker.early.shop docker.late.shop\n")

	t.Log("a container that outlives its workload is reported")
	s.write("berth.yaml", ranges+`workloads:
  - {name: web, ports: ["http,range=tools"], command: [docker, run, --sig-proxy=false, -p, "${BERTH_PORT_HTTP}:80", echo]}`)
	s.sh("berth reload")
	up.Await("Berth can stop only the docker command")
	s.reaches(s.office, "tcp 10.1.0.1:7100")
	up.end("TERM")
	up.Await("something still listens on its ports.*http=7100/tcp")
}

func TestAnAgentFollowsDockerWithoutTheUserlandProxy(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges)
	s.startDocker("--userland-proxy=false")
	s.image("echo", 80)
	s.start("berth server --data /var/lib/server --token-file admin.token").Await("msg=ready")
	s.host.Env = append(s.host.Env, "BERTH_TOKEN_FILE=admin.token")
	s.sh("berth apply -f berth.yaml; berth token create n1 --role node --node n1 >node.token; berth token create docker-n1 --role workload --node n1 --managed-by docker >docker.token")
	const agent = "berth agent --node n1 --address 10.1.0.1 --token-file node.token --docker"
	refused := s.start(agent)
	refused.Await("give --docker-token-file a token.*--role host")
	refused.Await("agent ready")
	refused.end("TERM")
	s.start(agent + " --docker-token-file docker.token").Await("agent ready")
	s.sh("docker run -d -p 7100-7109:80 echo")
	s.reaches(s.office, "tcp 10.1.0.1:7100")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7100")

	t.Log("Docker's forward policy blocks Berth's own forwarding, until doctor's command is run")
	s.forward()
	s.isKeptFrom(s.office, "tcp 10.1.0.1:7170")
	s.obeyDoctor("Docker's forward policy")
	s.reaches(s.office, "tcp 10.1.0.1:7170")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7170")
}

// TestTheManualsPage does what docs/docker.md says, on a host that has Docker and ufw.
func TestTheManualsPage(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.host.Route("0.0.0.0/0", "198.51.100.2") // which leads no further
	s.sh("ufw --force enable")
	s.startDocker("")
	s.image("arena", 7654)
	s.image("postgres:17", 5432)
	page, err := os.ReadFile(filepath.Join(lab.Root(t), "docs/docker.md"))
	must(t, err)
	s.installCompose()
	prints := map[string]string{
		"berth plan":     `db +port0 +tcp +fixed +5432`,
		"berth claims":   `(?s)db.shop +tcp-5432 +5432/tcp +db .*enforced.*game.shop +udp-7654 +70\d\d/udp +game .*enforced`,
		"berth services": `(game.shop +udp-7654 +udp +198.51.100.1:70\d\d .*\n){2}`,
		"berth explain":  `does not allow this source`,
		// The one finding is that this Docker is no unit of systemd's.
		"berth doctor": `^warning: .*\[other_ports_close_late\]\n  fix: .*\n(not checked: .*\n)*$`,
	}
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		for line := range strings.Lines(strings.ReplaceAll(block[1], "sudo ", "")) { // the test is root
			command := strings.Join(strings.Fields(line)[:2], " ")
			if command == "berth init" {
				s.sh(line + "berth plan --strict -f berth.yaml; grep 'ports: other' berth.yaml")
				for _, file := range regexp.MustCompile("(?s)```yaml\n(# (\\S+)\n.*?)```").FindAllStringSubmatch(string(page), -1) {
					s.write(file[2], file[1])
				}
			} else if pattern, checked := prints[command]; checked {
				s.await(line, pattern)
				delete(prints, command)
			} else if command == "berth up" {
				s.start(line).Await("Berth is up")
			} else {
				s.sh(line)
			}
		}
	}
	if len(prints) > 0 {
		t.Errorf("the page has none of %q", prints)
	}
	for port := range strings.FieldsSeq(s.sh(`docker ps --format '{{.Ports}}' | grep -oP '0\.0\.0\.0:\K70\d\d'`)) {
		s.reaches(s.outside, "udp 198.51.100.1:"+port)
	}
	s.reaches(s.outside, "udp [2001:db8::1]:7000")
	s.reaches(s.office, "tcp 10.1.0.1:5432", "tcp [fd01::1]:5432")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:5432", "tcp [2001:db8::1]:5432")
	s.sh("docker compose down")
	s.await("berth claims | wc -l", "^1\n")
	s.sh("kill $(cat /run/docker.pid)")
	s.await("berth doctor || true", "containers_not_followed")
}
