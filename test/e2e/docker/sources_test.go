//go:build e2e && linux

package docker_test

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"github.com/berth/berth/internal/testkit/lab"
)

// publishers are a DNS server and a CDN's web server, both at the office's address.
type publishers struct {
	// home is the address of home.example.net, or a code of failure such as "SERVFAIL".
	home atomic.Value
	list atomic.Pointer[http.HandlerFunc]
}

func (p *publishers) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply, question := new(dns.Msg).SetReply(query), query.Question[0]
	answer := "10.1.0.2"
	if question.Name == "home.example.net." {
		answer = p.home.Load().(string)
	}
	reply.RecursionAvailable, reply.Rcode = true, dns.StringToRcode[answer]
	if address := net.ParseIP(answer); address != nil && question.Qtype == dns.TypeA {
		reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 1}, A: address}}
	}
	_ = w.WriteMsg(reply) // the server asks again
}

func (p *publishers) answer(h http.HandlerFunc) { p.list.Store(&h) }

func (p *publishers) publish(text string) {
	p.answer(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) })
}

func (s *site) startPublishers() *publishers {
	p := &publishers{}
	s.sh("berth tls init --dir cdn --host cdn.example; echo nameserver 10.1.0.2 >/etc/resolv.conf")
	s.host.Env = append(s.host.Env, "SSL_CERT_FILE="+filepath.Join(s.dir, "cdn/ca.pem"))
	resolver := &dns.Server{PacketConn: s.office.ListenPacket("udp", ":53"), Handler: p}
	web := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*p.list.Load())(w, r) })}
	listener := s.office.Listen("tcp", ":443")
	// Both end with their sockets.
	go func() { _ = resolver.ActivateAndServe() }()
	go func() {
		_ = web.ServeTLS(listener, filepath.Join(s.dir, "cdn/server.pem"), filepath.Join(s.dir, "cdn/server-key.pem"))
	}()
	return p
}

// neighbour adds a host at NETWORK.2, behind an interface of this name.
func (s *site) neighbour(name, network string) *lab.Host {
	h := lab.NewHost(s.t, name)
	link := lab.NewNetwork(s.t)
	own := link.Join(s.host, network+".1/24")
	link.Join(h, network+".2/24")
	s.sh(fmt.Sprintf("ip link set %s down; ip link set %[1]s name %s up", own.Name, name))
	return h
}

func (s *site) comesToBeKeptFrom(from *lab.Host, target string) {
	s.t.Helper()
	lab.Eventually(s.t, target+" to close to "+from.Name, func() error {
		if echoes(from, target, patience) == nil {
			return fmt.Errorf("it answers")
		}
		return nil
	})
}

func TestThePageOnSources(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	vpn, home := s.neighbour("tailscale0", "100.64.0"), s.neighbour("line", "203.0.113")
	p := s.startPublishers()
	p.home.Store("203.0.113.2")
	p.publish("# edge\r\n198.51.100.0/24\r\n")
	s.startDocker("")
	s.image("shop", 80)
	s.image("arena", 7654)
	page, err := os.ReadFile(filepath.Join(lab.Root(t), "docs/sources.md"))
	must(t, err)
	s.write("berth.yaml", strings.Replace(regexp.MustCompile("(?s)```yaml\n(# berth.yaml.*?)```").FindStringSubmatch(string(page))[1], "every: 1h", "every: 1s", 1))
	var up daemon
	var start, printed string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		for line := range strings.Lines(strings.ReplaceAll(block[1], "sudo ", "")) {
			if strings.HasPrefix(line, "berth up") {
				start, up = line, s.start(line)
				up.Await("Berth is up")
			} else {
				printed += s.sh(line)
			}
		}
	}
	if !regexp.MustCompile(`(?s)cdn .*home .*198.51.100.0/24 \(source "cdn"\)`).MatchString(printed) {
		t.Errorf("the commands print:\n%s", printed)
	}
	const site, admin = "tcp 198.51.100.1:443", "tcp 203.0.113.1:8443"
	asThePageSays := func() {
		t.Helper()
		s.reaches(s.outside, site, "udp 198.51.100.1:27015")
		s.reaches(vpn, "tcp 100.64.0.1:8443")
		s.reaches(home, admin)
		s.reaches(s.office, "tcp 10.1.0.1:27015", "tcp 10.1.0.1:9100")
		s.isKeptFrom(s.outside, "tcp 198.51.100.1:8443", "tcp 198.51.100.1:27015", "tcp 198.51.100.1:9000", "tcp [2001:db8::1]:9000", "tcp 198.51.100.1:9100")
		s.isKeptFrom(s.office, "tcp 10.1.0.1:443", "tcp 10.1.0.1:9000")
	}
	asThePageSays()
	s.sh("docker restart -t0 stats")
	s.reaches(s.office, "tcp 10.1.0.1:9100")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:9100")

	t.Log("a source that fails or lies keeps its value, and says so")
	p.home.Store("SERVFAIL")
	for says, lie := range map[string]http.HandlerFunc{
		"503":        func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"HTML":       func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!DOCTYPE html>\n<p>10.1.0.0/24") },
		"no address": func(http.ResponseWriter, *http.Request) {},
		"every":      func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "0.0.0.0/1\n128.0.0.0/1\n") },
		"to its end": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "100")
			fmt.Fprint(w, "10.1.0.0/24\n")
		},
	} {
		p.answer(lie)
		s.await("berth sources", "cdn .*"+says)
		s.reaches(s.outside, site)
		s.isKeptFrom(s.office, "tcp 10.1.0.1:443")
	}
	s.await("berth doctor || true", `(?s)cdn.*home.*SERVFAIL`)
	s.await("curl -s http://127.0.0.1:4780/metrics", `berth_source_stale\{source="cdn"\} 1`)

	t.Log("all of it holds while Berth is stopped, also for a container that starts then; and after a reboot's worth of loss")
	up.end("TERM")
	s.sh("docker run -d --name late -p 9200:80 shop")
	s.reaches(s.host, "tcp 127.0.0.1:9200")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:9200")
	asThePageSays()
	s.sh("nft delete table inet berth")
	s.start(start).Await("Berth is up")
	asThePageSays()

	t.Log("a source that changes is followed, and a name that is gone allows nobody")
	p.publish("10.1.0.2 ; moved\n")
	p.home.Store("198.51.100.2")
	s.reaches(s.office, "tcp 10.1.0.1:443")
	s.reaches(s.outside, "tcp 198.51.100.1:8443")
	s.isKeptFrom(s.outside, site)
	s.isKeptFrom(home, admin)
	p.home.Store("NXDOMAIN")
	s.comesToBeKeptFrom(s.outside, "tcp 198.51.100.1:8443")
	s.reaches(vpn, "tcp 100.64.0.1:8443")
}

func TestTheFileThatInitPrintsCutsNothingOff(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.startDocker("")
	s.image("shop", 80)
	s.start("./echo 22")
	s.start("./echo 6379")
	s.sh("docker run -d --name web -p 8080:80 -p 8080:80/udp shop")
	s.start("./echo 10.1.0.1:2224")
	s.sh("docker run -d --name forge -p 198.51.100.1:2224:80 shop")
	s.reaches(s.office, "tcp 10.1.0.1:2224")
	serving := []string{"tcp 198.51.100.1:2224", "tcp 198.51.100.1:22", "tcp 198.51.100.1:6379", "tcp 198.51.100.1:8080", "udp 198.51.100.1:8080"}
	s.reaches(s.outside, serving...)
	if file := s.sh("berth init | tee berth.yaml"); !strings.Contains(file, "22/tcp: SSH") || !strings.Contains(file, `Container "web"`) || !strings.Contains(file, `Program "echo"`) {
		t.Errorf("the file is:\n%s", file)
	}
	s.up("--docker")
	s.sh("docker run -d --name later -p 9000:80 shop")
	s.reaches(s.outside, serving...)
	s.reaches(s.office, "tcp 10.1.0.1:2224")
	s.reaches(s.host, "tcp 127.0.0.1:9000")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:9000")
}

func TestOtherPortsLeaveTheHostsProgramsAloneWhateverAnImageDeclares(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.startDocker("")
	s.image("shop", 80)
	s.start("./echo 22")
	s.write("berth.yaml", "ranges: [{name: rest, ports: other, managedBy: docker}]")
	up := s.up("--docker")
	s.sh("docker run -d --name forge --network host --expose 22 shop; docker run -d --name later -p 9000:80 shop")
	s.await("berth claims", `(?s)forge.* 22/tcp .*later.*enforced`)
	s.reaches(s.outside, "tcp 198.51.100.1:22")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:9000")
	s.await("berth doctor || true", `22.* no range`)
	s.sh("docker run -d --name mute --network host --label berth.allow=10.1.0.0/24 shop 5006")
	up.Await("berth.allow.*exposes no port")
}

func TestAContainerInheritsNoLabelWhileTheServerIsDown(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", "ranges: [{name: rest, ports: other, managedBy: docker, permit: [any]}]")
	s.startDocker("")
	s.image("shop", 80)
	server := s.start("berth server --data /var/lib/server --token-file admin.token")
	server.Await("msg=ready")
	s.host.Env = append(s.host.Env, "BERTH_TOKEN_FILE=admin.token")
	s.sh("berth apply -f berth.yaml")
	s.start("berth agent --node n1 --address 10.1.0.1 --token-file admin.token --docker").Await("agent ready")
	s.sh("for port in 5001 5002 5003; do docker run -d --name old$port -p $port:80 --label berth.allow=any shop; done")
	s.reaches(s.outside, "tcp 198.51.100.1:5001", "tcp 198.51.100.1:5002", "tcp 198.51.100.1:5003")
	server.end("TERM")
	s.sh(`docker rm -f old5001 old5002 old5003
		docker run -d -p 5001:80 shop
		docker run -d -p 5002:80 --label berth.allow=10.1.0.0/24 shop
		docker run -d -p 5003:80 --label berth.allow=Any shop`)
	s.reaches(s.host, "tcp 127.0.0.1:5001", "tcp 127.0.0.1:5002")
	s.reaches(s.outside, "tcp 198.51.100.1:5003")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:5001", "tcp [2001:db8::1]:5001", "tcp 198.51.100.1:5002")
}
