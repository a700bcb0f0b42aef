//go:build e2e && linux

package docker_test

import "testing"

func TestLabelsSayWhoMayComeAndAllElseIsClosed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", `
sources: {office: [10.1.0.0/24]}
ranges:
  - {name: game, ports: 7000, protocol: udp, allow: [any], managedBy: docker}
  - {name: console, ports: 7000, protocol: tcp, allow: [office], managedBy: docker}
  - {name: rest, ports: other, managedBy: docker, permit: [any]}
`)
	s.startDocker("")
	s.image("echo", 80)
	s.up("--docker")
	s.sh(`docker run -d --name game -p 7000:80 -p 7000:80/udp echo
		docker run -d --name plain -p 9000:80 echo
		docker run -d --name web -p 9001:80 -l berth.allow=any echo
		docker run -d --name db -p 9002:80 -l berth.allow.80=office echo
		docker run -d --name typo -p 9003:80 -l berth.allow=office,ofice echo`)
	s.await("berth claims", `(?s)9002/tcp +rest .*open to office +enforced.*9003/tcp +rest .*this host only +enforced`)
	s.reaches(s.outside, "udp 198.51.100.1:7000", "tcp 198.51.100.1:9001")
	s.reaches(s.office, "tcp 10.1.0.1:7000", "tcp 10.1.0.1:9002")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7000", "tcp 198.51.100.1:9000", "tcp 198.51.100.1:9002")
	s.isKeptFrom(s.office, "tcp 10.1.0.1:9000", "tcp 10.1.0.1:9003")
	s.await("berth doctor || true", `(?s)docker.typo.*no source "ofice"`)
	s.await("berth explain shop:9003 --from 10.1.0.2", `Note: .*berth.allow.*no source "ofice"`)
	// This Docker is no unit of systemd's.
	s.await("berth doctor || true", `(?s)docker.service.*over IPv6.*other_ports_close_late.*userland-proxy`)

	t.Log("the same holds at the containers' own addresses")
	s.office.Route("172.16.0.0/12", "10.1.0.1")
	s.reaches(s.office, "tcp "+s.addressOf("db")+":80")
	s.isShutOut(s.office, "tcp "+s.addressOf("typo")+":80")

	t.Log("and after a restart")
	s.sh("docker restart -t 0 db")
	s.reaches(s.office, "tcp 10.1.0.1:9002")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:9002")
}

func TestTwoWorkloadsHaveOneNumberAtTwoAddresses(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", `
ranges:
  - {name: site, ports: 4443, network: 198.51.100.1/32, allow: [any]}
  - {name: intranet, ports: 4443, network: 10.1.0.1/32, allow: [10.1.0.0/24]}
workloads:
  - {name: site, command: [./echo, "${BERTH_ADDR_WEB}"], ports: ["web,range=site"]}
  - {name: intranet, command: [./echo, "${BERTH_IP_WEB}:${BERTH_PORT_WEB}"], ports: ["web,range=intranet"]}
`)
	s.up("")
	s.outside.Route("10.1.0.0/24", "198.51.100.1")
	s.reaches(s.outside, "tcp 198.51.100.1:4443")
	s.reaches(s.office, "tcp 10.1.0.1:4443")
	s.isKeptFrom(s.outside, "tcp 10.1.0.1:4443")
	s.await("berth services intranet", `10\.1\.0\.1:4443`)
	s.sh("berth reload")
}
