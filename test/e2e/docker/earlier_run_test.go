//go:build e2e && linux

package docker_test

import (
	"strings"
	"testing"
)

func TestUpWithNewDataSaysWhatBecomesOfEarlierRanges(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start("./echo 5432")
	s.start("./echo 6100")
	s.start("./echo 6150")
	s.write("berth.yaml", "ranges: [{name: db, ports: 5432, managedBy: docker}, {name: tools, ports: 6100-6199, managedBy: docker}]")
	s.up("--data /var/lib/first").end("TERM")
	s.reaches(s.host, "tcp 127.0.0.1:5432", "tcp 127.0.0.1:6100", "tcp 127.0.0.1:6150")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:5432", "tcp 198.51.100.1:6150")

	t.Log("without a file they stay guarded")
	up := s.start("berth up --firewall --address 10.1.0.1 --data /var/lib/second")
	up.Await(`\[db tools\], which stay guarded`)
	up.Await("Berth is up")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:5432")
	up.end("TERM")

	t.Log("a file that would open a port in use is refused")
	s.write("berth.yaml", "ranges: [{name: tools, ports: 6100-6150, managedBy: docker}]")
	s.start("berth up -f berth.yaml --address 10.1.0.1 --data /var/lib/third").Await("would open 5432 to anyone.*range db")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:5432")

	t.Log("another replaces them")
	s.write("berth.yaml", "ranges: [{name: tools, ports: 6100-6150, managedBy: docker}, {name: public, ports: 5432, managedBy: docker, open: always, allow: [any]}]")
	up = s.up("--data /var/lib/fourth")
	s.reaches(s.outside, "tcp 198.51.100.1:5432")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:6100", "tcp 198.51.100.1:6150")
	up.end("TERM")
	for text, want := range map[string]bool{"stay guarded": false, "6151-6199 is no longer filtered": true} {
		if strings.Contains(up.Output(), text) != want {
			t.Errorf("the log should have %q: %t\n%s", text, want, up.Output())
		}
	}
}

func TestAnAgentTakesOverTheContainersOfUp(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges)
	s.startDocker("")
	s.image("echo", 80)
	up := s.up("--docker")
	s.sh("docker run -d --name db -p 7150:80 echo; docker run -d --name gone -p 7160:80 echo")
	s.reaches(s.office, "tcp 10.1.0.1:7150", "tcp 10.1.0.1:7160")
	up.end("TERM")
	s.sh("docker rm -f gone")
	s.start("berth server --data /var/lib/server --token-file admin.token").Await("msg=ready")
	s.host.Env = append(s.host.Env, "BERTH_TOKEN_FILE=admin.token")
	s.sh("berth token create n1 --role node --node n1 >node.token; berth token create docker-n1 --role workload --node n1 --managed-by docker >docker.token")
	s.start("berth agent --node n1 --address 10.1.0.1 --token-file node.token --docker --docker-token-file docker.token").Await("agent ready")

	t.Log("the ranges that the node keeps are not called open")
	s.await("berth claims --search docker.db", "pending .*keeps its own definition")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7150")
	if said := s.sh("berth claims; berth explain n1:7150 --from 198.51.100.2; berth doctor || true"); strings.Contains(said, "open to anyone") ||
		strings.Contains(said, "unguarded") || strings.Contains(said, "in no range") || strings.Contains(said, "clash") {
		t.Errorf("Berth says:\n%s", said)
	}

	t.Log("the earlier run's table stays until the ranges are back")
	s.reaches(s.office, "tcp 10.1.0.1:7150")
	s.sh("berth apply -f berth.yaml --wait")
	s.await("berth claims | cut -d' ' -f1 | xargs", "^CLAIM docker.db.n1\n")
	if table := s.sh("berth firewall show"); strings.Contains(table, "7160") {
		t.Errorf("the port of the container that has ended is still open:\n%s", table)
	}
	s.reaches(s.office, "tcp 10.1.0.1:7150")
}
