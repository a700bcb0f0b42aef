//go:build e2e && linux

package docker_test

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// podman is an engine on the site: the command that reaches it, and its socket.
type podman struct {
	daemon
	command, socket string
}

// startPodman starts the API of root's Podman, or of a new user's, with the image echo.
func (s *site) startPodman(rootless bool) podman {
	s.t.Helper()
	lab.Peer(s.t, "podman")
	s.sh(`install -D -t /run/tools echo nocgroup; mkdir -p /etc/containers /run/podman
cat >/etc/containers/containers.conf <<END
[containers]
default_ulimits = []
default_sysctls = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "nocgroup"
runtimes = {nocgroup = ["/run/tools/nocgroup"]}
[network]
network_backend = "netavark"
END`)
	p := podman{command: "env STORAGE_DRIVER=vfs podman", socket: "/run/podman/podman.sock"}
	if rootless {
		// A user cannot mount a new /proc where parts of the old are covered, so these containers share the site's.
		s.sh(`useradd --no-log-init --uid 5000 --create-home --home-dir /run/gamer gamer; install -d -o gamer /run/user/5000 /run/user/5000/podman
			sed -i '/^default_ulimits/a pidns = "host"' /etc/containers/containers.conf
			mknod -m 666 /run/tun c 10 200; mount --bind /run/tun /dev/net/tun`)
		p.command = "setpriv --reuid gamer --regid gamer --init-groups env -i -C / PATH=/usr/sbin:/usr/bin HOME=/run/gamer XDG_RUNTIME_DIR=/run/user/5000 STORAGE_DRIVER=vfs podman"
		p.socket = "/run/user/5000/podman/podman.sock"
	}
	p.site = s
	p.run(`tar -ch echo | podman import --change 'ENTRYPOINT ["/echo"]' --change 'CMD ["80"]' - echo`)
	p.serve()
	return p
}

func (p *podman) serve() {
	p.daemon = p.site.start(p.command + " system service --time 0 unix://" + p.socket)
	p.site.await("curl -s --unix-socket "+p.socket+" http://podman/_ping", "OK")
}

// run runs a script in which podman is this engine.
func (p podman) run(script string) string {
	p.site.t.Helper()
	return p.site.sh("podman() { " + p.command + ` "$@"; }` + "\n" + script)
}

const boxes = "ranges:\n  - {name: boxes, ports: 7200-7299, allow: [10.1.0.0/24], managedBy: docker}\n"

func TestBerthFollowsPodman(t *testing.T) {
	t.Parallel()
	for name, rootless := range map[string]bool{"rootful": false, "rootless": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			s.write("berth.yaml", boxes+"  - {name: rest, ports: other, permit: [any], managedBy: docker}\n")
			p := s.startPodman(rootless)
			s.up("--docker=" + p.socket)
			followsPodman(t, s, p)

			t.Log("doctor has no advice that is for Docker")
			s.doctorSays(`docker\.service|daemon\.json|DOCKER-USER`, false)
			s.doctorSays(`rootless.*other_ports_close_late.*\n.*a range with numbers`, rootless)
			p.run("podman run -d --name public --label berth.allow=any -p 9001:82 echo 82; podman run -d --name hidden echo 82")
			s.reaches(s.outside, "tcp 198.51.100.1:9001")
			s.sh("ufw --force enable")
			s.isKeptFrom(s.office, "tcp 10.1.0.1:7210")
			s.obeyDoctor("ufw")
			s.reaches(s.office, "tcp 10.1.0.1:7210")
			s.reaches(s.outside, "tcp 198.51.100.1:9001")
			s.isKeptFrom(s.outside, "tcp 198.51.100.1:7210")
			if !rootless {
				t.Log("that advice opens no other container's port")
				hidden := "tcp " + regexp.MustCompile(`10\.88\.\d+\.\d+`).FindString(p.run("podman inspect -f '{{.NetworkSettings.IPAddress}}' hidden")) + ":82"
				s.office.Route("10.88.0.0/16", "10.1.0.1")
				s.isKeptFrom(s.office, hidden)
				s.sh("ufw disable")
				s.reaches(s.office, hidden)
			}
			p.end("TERM")
			s.await("berth doctor || true", `asking Podman at .*containers_not_followed.*\n.*podman\.socket`)
		})
	}
}

func followsPodman(t *testing.T, s *site, p podman) {
	// soon fails if the claims change only at the next look that no event has caused.
	soon := func(script, pattern string) {
		t.Helper()
		began := time.Now()
		if s.await(script, pattern); time.Since(began) > 6*time.Second {
			t.Errorf("%s printed %s only after %s", script, pattern, time.Since(began))
		}
	}
	t.Log("a container is published while it is healthy")
	s.sh("mkdir /run/signs")
	p.run(`podman run -d --name sick -p 7201:80 -v /run/signs:/signs --health-cmd '["/echo","check","/signs/well"]' --health-retries 1 echo`)
	s.await("berth claims --search sick", "7201/tcp .*not ready")
	p.run("touch /run/signs/well; podman healthcheck run sick")
	soon("berth services sick || true", "10.1.0.1:7201")
	p.run("rm /run/signs/well; podman healthcheck run sick || true")
	soon("berth claims --search sick", "7201/tcp .*not ready")

	t.Log("a stopped container's claim goes at once")
	p.run("podman stop -t 0 sick")
	soon("berth claims | wc -l", "^1\n")

	t.Log("every port of a span is claimed, and so is an exposed port on the host's network")
	p.run(`podman run -d --name span -p 7210-7212:80-82/udp -p 7210:82 -p 9000:82 echo 82
		podman run -d --name onhost --network host --expose 7203 echo 7203 --expose 7205
		tar -ch echo | podman import --change 'ENTRYPOINT ["/echo"]' --change 'EXPOSE 7204' - exposing
		podman run -d --name byimage --network host exposing 7204`)
	s.reaches(s.office, "tcp 10.1.0.1:7210", "udp 10.1.0.1:7212", "tcp 10.1.0.1:7203", "tcp 10.1.0.1:7204")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7210", "tcp [2001:db8::1]:7210", "udp 198.51.100.1:7212", "tcp 198.51.100.1:7203", "tcp 198.51.100.1:9000")

	t.Log("a container that shares another's network, as in a pod, has no claim of its own")
	p.run("podman run -d --name member --network container:span echo 81; podman rm -f -t 0 byimage")
	s.await("berth claims | cut -s -d. -f2 | uniq | xargs", "^onhost span\n")
	if claims := s.sh("berth claims"); strings.Contains(claims, "7205") {
		t.Errorf("an argument of the container's program is taken for a port:\n%s", claims)
	}
	p.run("podman rm -f -t 0 member onhost")
	s.await("berth claims | cut -s -d. -f2 | uniq | xargs", "^span\n")
}

func TestTwoEnginesLeaveEachOthersContainersAlone(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", boxes)
	s.startDocker("")
	s.image("echo", 80)
	p := s.startPodman(false)
	// Docker's forward policy would drop Podman's flows.
	s.sh("iptables -P FORWARD ACCEPT; docker run -d --name web -p 7200:80 echo")
	p.run("podman run -d --name web -p 7201:80 echo")
	s.outside.Route("10.88.0.0/16", "198.51.100.1")
	s.reaches(s.outside, "tcp 10.88.0.2:80")
	flags := "--docker --docker=" + p.socket
	up := s.up(flags)
	guarded := func() {
		t.Helper()
		s.reaches(s.office, "tcp 10.1.0.1:7200", "tcp 10.1.0.1:7201")
		s.isShutOut(s.outside, "tcp 10.88.0.2:80")
		s.isKeptFrom(s.outside, "tcp 198.51.100.1:7200", "tcp 198.51.100.1:7201")
	}
	guarded()
	s.await("berth services web", `(?s):7200.*:7201|:7201.*:7200`)

	t.Log("while one is down, also across a restart, its containers stay guarded and the other's are followed")
	p.end("TERM")
	up.end("TERM")
	s.up(flags)
	s.sh("docker run -d --name late -p 7202:80 echo")
	s.reaches(s.office, "tcp 10.1.0.1:7202")
	guarded()
	p.run("podman rm -f -t 0 web")
	p.serve()
	s.await("berth claims | cut -d' ' -f1 | xargs", "^CLAIM docker.late.shop docker.web.shop\n")
}
