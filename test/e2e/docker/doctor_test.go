//go:build e2e && linux

package docker_test

import (
	"regexp"
	"strings"
	"testing"
)

// doctorSays checks one report of doctor's against a pattern.
func (s *site) doctorSays(pattern string, want bool) {
	s.t.Helper()
	if report := s.sh("berth doctor || true"); regexp.MustCompile(pattern).MatchString(report) != want {
		s.t.Errorf("the report should match %s: %t\n%s", pattern, want, report)
	}
}

func TestDoctorFindsWhomUFWKeepsFromAContainer(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", `ranges: [{name: db, ports: 5432-5439, allow: [10.0.9.0/24, 10.1.0.0/24, "fd00:9::/64", "fd01::/64"], managedBy: docker}]`)
	s.sh("ufw --force enable")
	s.startDocker("")
	s.image("echo", 80)
	s.up("--docker")
	enforced := func(name string) { s.await("berth claims --search "+name, "enforced") }

	t.Log("a port that Docker translates needs no rule of ufw's")
	s.sh("docker run -d --name four -p 0.0.0.0:5433:80 echo")
	enforced("four")
	s.reaches(s.office, "tcp 10.1.0.1:5433")
	s.doctorSays("other_firewall", false)
	s.doctorSays(`not checked: other firewalls.*"db".*translate`, true)

	t.Log("over IPv6 it does, for each source")
	s.sh("docker run -d --name both -p 5432:80 echo; ufw allow from fd00:9::/64 to any port 5432 proto tcp")
	enforced("both")
	s.isKeptFrom(s.office, "tcp [fd01::1]:5432")
	s.doctorSays(`error: ufw .*5432/tcp from fd01::2, which range "db" allows`, true)
	s.sh("ufw allow from fd01::/64 to any port 5432 proto tcp")
	s.reaches(s.office, "tcp [fd01::1]:5432")
	s.doctorSays("other_firewall", false)

	t.Log("and for a grant")
	grant := "berth allow " + strings.TrimSpace(s.sh("berth claims --search both | tail -1 | cut -d' ' -f1")) + " --for 1h --from "
	s.sh(grant + "198.51.100.2")
	s.reaches(s.outside, "tcp 198.51.100.1:5432")
	s.doctorSays("other_firewall", false)
	s.sh(grant + "2001:db8::2")
	s.isKeptFrom(s.outside, "tcp [2001:db8::1]:5432")
	s.doctorSays(`5432/tcp from 2001:db8::2, which grant`, true)
	s.obeyDoctor("ufw")
	s.reaches(s.outside, "tcp [2001:db8::1]:5432")

	t.Log("on the host's network, IPv4 meets ufw too")
	s.sh("docker run -d --name onhost --network host --expose 5434 echo 5434; ufw allow from 10.0.9.0/24; ufw allow from fd00::/8")
	enforced("onhost")
	s.reaches(s.office, "tcp [fd01::1]:5434")
	s.isKeptFrom(s.office, "tcp 10.1.0.1:5434")
	s.doctorSays(`5434/tcp from 10.1.0.2`, true)
	s.obeyDoctor("ufw")
	s.reaches(s.office, "tcp 10.1.0.1:5434")
}
