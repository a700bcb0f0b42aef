package refresh_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/refresh"
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

func define(t *testing.T, s *servertest.Server, source api.NamedSource) {
	t.Helper()
	if _, err := s.Client.PutSource(t.Context(), source); err != nil {
		t.Fatal(err)
	}
}

// await waits until a source has these networks, and an error with this text, or for "" none.
func await(t *testing.T, s *servertest.Server, name, networks, problem string) api.NamedSource {
	t.Helper()
	for deadline := time.Now().Add(15 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		got, err := s.Client.Source(t.Context(), name)
		have, trouble := fmt.Sprint(slices.SortedFunc(got.Networks.All(), netip.Prefix.Compare)), got.Trouble(time.Now())
		if err == nil && have == networks && strings.Contains(trouble, problem) && (problem == "") == (trouble == "") {
			return got
		}
		if time.Now().After(deadline) {
			t.Fatalf("source %s has %s and %q (%v); want %s and %q", name, have, trouble, err, networks, problem)
		}
	}
}

// site serves whatever handler it was last given.
func site(t *testing.T) (url string, serve func(http.HandlerFunc)) {
	var current atomic.Pointer[http.HandlerFunc]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*current.Load())(w, r) }))
	t.Cleanup(server.Close)
	return server.URL, func(h http.HandlerFunc) { current.Store(&h) }
}

func text(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }
}

// raw sends a reply as it is, and hangs up.
func raw(reply string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = io.WriteString(conn, reply)
			_ = conn.Close()
		}
	}
}

func TestAListThatFailsOrLiesKeepsItsLastValue(t *testing.T) {
	t.Parallel()
	s := servertest.Start(t)
	for problem, bad := range map[string]http.HandlerFunc{
		"answers 404":      http.NotFound,
		"answers 206":      raw("HTTP/1.1 206 Partial Content\r\nContent-Length: 10\r\n\r\n192.0.2.9\n"),
		"has no address":   text(""),
		"is HTML":          text("<!doctype html>\n<p>Sign in"),
		"nearly everybody": text("0.0.0.0/1\n128.0.0.0/1\n"),
		`ips:2: "oops"`:    text("192.0.2.9\noops\n"),
		"to its end":       raw("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n192.0.2.9\n"),
		"unexpected EOF":   raw("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\na\r\n192.0.2.9\n\r\n"),
		"may be cut off":   raw("HTTP/1.0 200 OK\r\n\r\n192.0.2.9\n192.0.2.1"),
		"larger than":      raw("HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n"),
		"over 5 redirects": http.RedirectHandler("/again", http.StatusFound).ServeHTTP,
		"/ips: EOF":        raw(""),
	} {
		t.Run(problem, func(t *testing.T) {
			t.Parallel()
			url, serve := site(t)
			name := "list" + url[strings.LastIndex(url, ":")+1:]
			serve(text("192.0.2.0/24\n"))
			define(t, s, api.NamedSource{Name: name, URL: url + "/ips?key=secret", Every: api.Duration(time.Second)})
			await(t, s, name, "[192.0.2.0/24]", "")
			serve(bad)
			if got := await(t, s, name, "[192.0.2.0/24]", problem); strings.Contains(got.Status.Error, "secret") {
				t.Errorf("the error has the key: %s", got.Status.Error)
			}
			serve(text("198.51.100.0/24"))
			await(t, s, name, "[198.51.100.0/24]", "")
		})
	}
}

func TestRedirectsStayOffPlainHTTP(t *testing.T) {
	for _, c := range []struct {
		from, to string
		followed bool
	}{
		{"https://a.example", "https://b.example", true},
		{"http://127.0.0.1", "http://[::1]/x", true},
		{"https://a.example", "http://b.example", false},
		{"http://127.0.0.1", "http://b.example", false},
		{"https://a.example", "http://localhost:2379", false},
	} {
		err := refresh.CheckRedirect(httptest.NewRequest(http.MethodGet, c.to, nil), []*http.Request{httptest.NewRequest(http.MethodGet, c.from, nil)})
		if (err == nil) != c.followed {
			t.Errorf("from %s to %s: %v", c.from, c.to, err)
		}
	}
}

func TestOneServerRefreshesAndTheValueOutlastsThemAll(t *testing.T) {
	t.Parallel()
	a := servertest.Start(t)
	b := servertest.StartWith(t, servertest.Options{Store: a.Store})
	url, serve := site(t)
	var requests atomic.Int32
	serve(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		time.Sleep(time.Second / 2) // both servers look meanwhile
		text("192.0.2.0/24\n")(w, r)
	})
	define(t, a, api.NamedSource{Name: "cdn", URL: url})
	await(t, b, "cdn", "[192.0.2.0/24]", "")
	a.Stop()
	b.Stop()
	c := servertest.StartWith(t, servertest.Options{Store: a.Store})
	define(t, c, api.NamedSource{Name: "cdn", URL: url})
	if await(t, c, "cdn", "[192.0.2.0/24]", ""); requests.Load() != 1 {
		t.Errorf("the list was read %d times", requests.Load())
	}
}

func TestANewOriginVoidsTheFormerOne(t *testing.T) {
	t.Parallel()
	s := servertest.Start(t)
	url, serve := site(t)
	serve(text("192.0.2.0/24\n"))
	define(t, s, api.NamedSource{Name: "cdn", URL: url, Every: api.Duration(time.Second)})
	await(t, s, "cdn", "[192.0.2.0/24]", "")
	asked, answer := make(chan bool, 1), make(chan bool)
	serve(func(w http.ResponseWriter, r *http.Request) {
		asked <- true
		<-answer
		text("192.0.2.0/25\n")(w, r)
	})
	<-asked
	other, serveOther := site(t)
	serveOther(http.NotFound)
	define(t, s, api.NamedSource{Name: "cdn", URL: other})
	await(t, s, "cdn", "[]", "answers 404")
	close(answer)
	time.Sleep(time.Second / 4)
	await(t, s, "cdn", "[]", "answers 404")
	if found, _ := doctor.Sources(t.Context(), s.Client); len(found) != 1 || found[0].Code != "source_without_value" {
		t.Errorf("doctor finds %+v", found)
	}
}

// zone is what a DNS server says. It sends all its records of the type asked for, and all aliases, whatever their names.
type zone struct {
	records string
	// fails gives the reply's code for a type.
	fails               map[uint16]int
	truncates, isSilent bool
}

func resolver(t *testing.T) (address string, serve func(zone)) {
	var current atomic.Pointer[zone]
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, question *dns.Msg) {
		z, kind := current.Load(), question.Question[0].Qtype
		reply := new(dns.Msg).SetRcode(question, z.fails[kind])
		reply.Truncated = z.truncates && w.LocalAddr().Network() == "udp"
		for line := range strings.Lines(z.records) {
			if rr, _ := dns.NewRR(line); !reply.Truncated && (rr.Header().Rrtype == kind || rr.Header().Rrtype == dns.TypeCNAME) {
				reply.Answer = append(reply.Answer, rr)
			}
		}
		if !z.isSilent {
			_ = w.WriteMsg(reply)
		}
	})
	address = lab.FreeAddress(t).String()
	for _, network := range []string{"udp", "tcp"} {
		started := make(chan error, 2)
		server := &dns.Server{Addr: address, Net: network, Handler: handler, NotifyStartedFunc: func() { started <- nil }}
		go func() { started <- server.ListenAndServe() }()
		if err := <-started; err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = server.Shutdown() })
	}
	return address, func(z zone) { current.Store(&z) }
}

func TestLookups(t *testing.T) {
	t.Parallel()
	address, serve := resolver(t)
	for want, z := range map[string]zone{
		"[192.0.2.1/32 2001:db8::1/128] 1m0s": {records: "home.test. 60 A 192.0.2.1\nHOME.test. 90 AAAA 2001:db8::1"},
		"[192.0.2.2/32] 30s":                  {records: "b.test. 90 A 192.0.2.2\nhome.test. 30 CNAME a.test.\na.test. 90 CNAME b.test."},
		"[192.0.2.3/32] 1h0m0s":               {records: "home.test. 999999 A 192.0.2.3\nother.test. 5 A 192.0.2.66"},
		"[192.0.2.4/32] 5s":                   {records: "home.test. 0 A 192.0.2.4", truncates: true},
		"[] 5s":                               {},
		"answers SERVFAIL":                    {records: "home.test. 60 A 192.0.2.1", fails: map[uint16]int{dns.TypeAAAA: dns.RcodeServerFailure}},
		"answers REFUSED":                     {fails: map[uint16]int{dns.TypeA: dns.RcodeRefused}},
		"in a circle":                         {records: "home.test. 60 CNAME home.test."},
		"timeout":                             {isSilent: true},
	} {
		serve(z)
		set, ttl, err := refresh.LookUp(t.Context(), []string{address}, "home.test")
		got := fmt.Sprint(slices.SortedFunc(set.All(), netip.Prefix.Compare), ttl)
		if err != nil {
			got = err.Error()
		}
		if !strings.HasSuffix(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestANameIsFollowedThroughAFailureToItsEnd(t *testing.T) {
	t.Parallel()
	address, serve := resolver(t)
	s := servertest.StartWith(t, servertest.Options{Resolver: address})
	serve(zone{records: "home.test. 1 A 192.0.2.1"})
	define(t, s, api.NamedSource{Name: "home", DNS: "home.test"})
	await(t, s, "home", "[192.0.2.1/32]", "")
	serve(zone{fails: map[uint16]int{dns.TypeA: dns.RcodeServerFailure}})
	await(t, s, "home", "[192.0.2.1/32]", "SERVFAIL")
	if found, _ := doctor.Sources(t.Context(), s.Client); len(found) != 1 || found[0].Code != "source_stale" {
		t.Errorf("doctor finds %+v", found)
	}
	serve(zone{fails: map[uint16]int{dns.TypeA: dns.RcodeNameError, dns.TypeAAAA: dns.RcodeNameError}})
	await(t, s, "home", "[]", "")
}
