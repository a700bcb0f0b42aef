package client_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// counted is a server that counts its connections.
type counted struct {
	*httptest.Server
	opened, closed atomic.Int32
}

func count(t *testing.T, handler http.Handler, start func(*httptest.Server)) *counted {
	s := &counted{Server: httptest.NewUnstartedServer(handler)}
	s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			s.opened.Add(1)
		case http.StateClosed:
			s.closed.Add(1)
		}
	}
	start(s.Server)
	t.Cleanup(s.Close)
	return s
}

func (s *counted) awaitAllClosed(t *testing.T) {
	lab.Eventually(t, "the connections to close", func() error {
		if open := s.opened.Load() - s.closed.Load(); open > 0 {
			return fmt.Errorf("%d are open", open)
		}
		return nil
	})
}

func TestAConnectionIsKeptUntilTheClientIsClosed(t *testing.T) {
	for name, listen := range map[string]func(*httptest.Server){"plain": (*httptest.Server).Start, "TLS": (*httptest.Server).StartTLS} {
		t.Run(name, func(t *testing.T) {
			s := count(t, http.StripPrefix("/below", start(t).API), listen)
			berth := connect(t, client.Config{Servers: []string{s.URL + "/below/"}, TLS: s.Client().Transport.(*http.Transport).TLSClientConfig, RetryFor: -1})
			made, err := berth.PutClaim(t.Context(), claim("a"))
			_, missing := berth.Claim(t.Context(), "b")
			if err = errors.Join(err, berth.Release(t.Context(), "a", made.UID)); err != nil || api.CodeOf(missing) != api.CodeNotFound {
				t.Fatalf("got %v, and for a missing claim %v", err, missing)
			}
			if _, err := berth.Ranges(t.Context()); err != nil || s.opened.Load() != 1 {
				t.Errorf("a success, a refusal and an empty reply took %d connections, %v", s.opened.Load(), err)
			}

			berth.Close()
			s.awaitAllClosed(t)
		})
	}
}

func TestTheTokenGoesOnlyToATrustedServer(t *testing.T) {
	var shown atomic.Value
	s := count(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		shown.Store(r.Header.Get("Authorization"))
		fmt.Fprint(w, `{"version":"1"}`)
	}), (*httptest.Server).StartTLS)
	trusting := s.Client().Transport.(*http.Transport).TLSClientConfig
	misnamed := trusting.Clone()
	misnamed.ServerName = "another.test"
	late := trusting.Clone()
	late.Time = func() time.Time { return s.Certificate().NotAfter.Add(time.Hour) }
	for advice, config := range map[string]*tls.Config{"give the CA": nil, "by a name in its certificate": misnamed, "renew that certificate": late} {
		_, err := connect(t, client.Config{Servers: []string{s.URL}, Token: "secret", TLS: config, RetryFor: -1}).Info(t.Context())
		if api.CodeOf(err) != api.CodeUnavailable || !strings.Contains(err.Error(), "cannot trust") || !strings.Contains(err.Error(), advice) || shown.Load() != nil {
			t.Errorf("got %v; the server saw %v", err, shown.Load())
		}
	}
	if _, err := connect(t, client.Config{Servers: []string{s.URL}, Token: "secret", TLS: trusting}).Info(t.Context()); err != nil || shown.Load() != "Bearer secret" {
		t.Errorf("got %v; the server saw %v", err, shown.Load())
	}
}

func TestACallThatIsHeldEndsWithItsContextOrItsTimeout(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	s := count(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		cancel()
		<-r.Context().Done()
	}), (*httptest.Server).Start)
	_, err := connect(t, client.Config{Servers: []string{s.URL}, Timeout: time.Hour}).PutClaim(ctx, claim("a"))
	if !errors.Is(err, context.Canceled) || api.CodeOf(err) != api.CodeOutcomeUnknown {
		t.Errorf("cancelled: %v", err)
	}
	_, err = connect(t, client.Config{Servers: []string{s.URL}, Timeout: 50 * time.Millisecond, RetryFor: -1}).Info(t.Context())
	if api.CodeOf(err) != api.CodeUnavailable || !strings.Contains(err.Error(), "timeout") {
		t.Errorf("timed out: %v", err)
	}
	s.awaitAllClosed(t)
}

func TestLargeRequestsAndRepliesGetThrough(t *testing.T) {
	berth, big := start(t).Client, claim("big")
	big.Labels = api.Labels{"filler": strings.Repeat("x", 60000)}
	_, err := berth.PutClaim(t.Context(), big)
	got, getErr := berth.Claim(t.Context(), "big")
	if err = errors.Join(err, getErr); err != nil || got.Labels["filler"] != big.Labels["filler"] {
		t.Errorf("got a label of %d bytes, %v", len(got.Labels["filler"]), err)
	}
}

// reciting answers each request with the same bytes, and hangs up if they end in "<close>".
func reciting(t *testing.T, text string) string {
	text, hangUp := strings.CutSuffix(strings.ReplaceAll(text, "\n", "\r\n"), "<close>")
	return count(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		conn, requests, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer func() { _ = conn.Close() }()
		for fmt.Fprint(conn, text); !hangUp; fmt.Fprint(conn, text) {
			next, err := http.ReadRequest(requests.Reader)
			if err != nil {
				return
			}
			_, _ = io.Copy(io.Discard, next.Body)
		}
	}), (*httptest.Server).Start).URL
}

func TestRepliesAsAProxyMayWordThem(t *testing.T) {
	const (
		body  = `{"name":"right"}`
		head  = "HTTP/1.1 200 OK\nContent-Length: 16\nContent-Type: application/json\nDate: now\n"
		usual = head + "\n" + body
	)
	for name, c := range map[string]struct {
		reply string
		code  api.Code
	}{
		"usual":                 {reply: usual},
		"chunked":               {reply: "HTTP/1.1 200 OK\nTransfer-Encoding: chunked\n\n10\n" + body + "\n0\nTrailing: x\n\n"},
		"after an interim one":  {reply: "HTTP/1.1 103 Early Hints\n\n" + usual},
		"ended by hanging up":   {reply: "HTTP/1.0 200 OK\n\n" + body + "<close>"},
		"cut short":             {head + "\n" + body[:5] + "<close>", api.CodeOutcomeUnknown},
		"not HTTP":              {"SSH-2.0-OpenSSH\n", api.CodeOutcomeUnknown},
		"a gateway's own fault": {"HTTP/1.1 502 Bad Gateway\nContent-Length: 0\n\n", api.CodeOutcomeUnknown},
	} {
		berth := connect(t, client.Config{Servers: []string{reciting(t, c.reply)}, RetryFor: -1})
		for range 2 { // the second shows what the first left behind
			if got, err := berth.PutClaim(t.Context(), claim("a")); c.code == "" && (err != nil || got.Name != "right") || c.code != "" && api.CodeOf(err) != c.code {
				t.Errorf("%s: got %q, %v", name, got.Name, err)
			}
		}
	}
}
