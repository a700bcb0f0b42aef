//go:build e2e && linux

package docker_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

func (s *site) addressOf(container string) string {
	return strings.TrimSpace(s.sh("docker inspect -f '{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}' " + container))
}

// isShutOut waits until a host no longer reaches a target.
func (s *site) isShutOut(from *lab.Host, target string) {
	s.t.Helper()
	lab.Eventually(s.t, from.Name+" to be shut out of "+target, func() error {
		if echoes(from, target, patience) == nil {
			return errors.New("it gets in")
		}
		return nil
	})
}

func TestANeighbourWithARouteDoesNotGetRoundARange(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges+"  - {name: routed, ports: 7200, allow: [], managedBy: docker, guardTarget: false}\n")
	s.startDocker("")
	s.image("echo", 80)
	s.sh("docker run -d --name db -p 7150:80 echo; docker run -d --name local -p 127.0.0.1:6500:80 echo; docker run -d --name routed -p 7200:80 echo")
	s.outside.Route("172.16.0.0/12", "198.51.100.1")
	s.office.Route("172.16.0.0/12", "10.1.0.1")
	// The neighbour sends what is for 127.0.0.1 to the host.
	s.outside.Sysctl("net.ipv4.conf.all.route_localnet", "1")
	s.outside.Run(lab.Peer(t, "ip"), "address", "flush", "dev", "lo")
	s.outside.Route("127.0.0.1/32", "198.51.100.1")
	ways := []string{"tcp " + s.addressOf("db") + ":80", "tcp " + s.addressOf("local") + ":80", "tcp 127.0.0.1:6500"}
	s.reaches(s.outside, ways...)

	s.up("--docker")
	for _, way := range ways {
		s.isShutOut(s.outside, way)
	}
	s.reaches(s.office, ways[0])
	s.reaches(s.host, ways...)
	s.reaches(s.outside, "tcp "+s.addressOf("routed")+":80")
	s.sh("docker run -d --name late -p 7151:80 echo")
	s.reaches(s.office, "tcp "+s.addressOf("late")+":80")
	s.isShutOut(s.outside, "tcp "+s.addressOf("late")+":80")
}

func TestOneContainersEndOrRenameCutsNoPlayerOfAnother(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges)
	s.startDocker("")
	s.image("echo", 80)
	s.up("--docker")
	s.sh(`docker run -d --name arena -p 198.51.100.1:7000:80 echo
		docker run -d --name other -p 10.1.0.1:7000:80 echo; docker run -d --name six -p [::]:7000:80 echo`)
	s.reaches(s.outside, "tcp 198.51.100.1:7000", "tcp [2001:db8::1]:7000")
	player, err := s.outside.Dial(t.Context(), "tcp", "198.51.100.1:7000")
	must(t, err)
	defer func() { _ = player.Close() }()
	flow := func() string {
		return s.sh("conntrack -L -p tcp -d 198.51.100.1 --state ESTABLISHED -o id | grep -o 'id=.*'")
	}
	before := flow()
	for _, step := range [][2]string{{"rm -f six", "arena other"}, {"rm -f other", "arena"}, {"rename arena lobby", "lobby"}} {
		s.sh("docker " + step[0])
		s.await("berth claims | cut -s -d. -f2 | xargs", "^"+step[1]+"\n")
		// Once this flow is gone, the sweep that follows the change has been made.
		s.sh("berth claim mark --port p,host=7160 --wait; conntrack -I -p udp -s 10.1.0.2 -d 10.1.0.1 --sport 1 --dport 7160 -t 100; berth ban 10.1.0.2 --wait")
		s.await("conntrack -L -p udp --dport 7160 | wc -l", "^0\n")
		s.sh("berth bans remove 10.1.0.2; berth release mark")
		if after := flow(); after != before {
			t.Fatalf("after docker %s the player's flow is %q, and was %q", step[0], after, before)
		}
	}
}
