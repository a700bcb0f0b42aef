package pki_test

import (
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/berth/berth/internal/pki"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// accepts reports whether a caller accepts a server of an authority.
func accepts(t *testing.T, caller *tls.Config, a pki.Authority) bool {
	pair := must(a.Issue("127.0.0.1"))
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.TLS = &tls.Config{Certificates: []tls.Certificate{must(tls.X509KeyPair(pair.Cert, pair.Key))}}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	conn, err := (&tls.Dialer{Config: caller}).DialContext(t.Context(), "tcp", server.Listener.Addr().String())
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

func TestAnEarlierCATrustsLaterOnesAndNotTheReverse(t *testing.T) {
	all := []pki.Authority{must(pki.NewAuthority(time.Now()))}
	for range 10 {
		all = append(all, must(all[len(all)-1].Replaced(time.Now())))
	}
	stranger := must(pki.NewAuthority(time.Now()))
	for way, trusting := range map[string]func(pki.Authority) *tls.Config{
		"file":   func(a pki.Authority) *tls.Config { return &tls.Config{RootCAs: must(pki.ParsePool("", a.Cert))} },
		"invite": func(a pki.Authority) *tls.Config { return pki.Pinned(pki.Pin(must(pki.FirstCertificate("", a.Cert)))) },
	} {
		for _, c := range []struct {
			caller, server int
			want           bool
		}{{0, 0, true}, {0, 1, true}, {0, 8, true}, {2, 10, true}, {0, 10, false}, {1, 0, false}} {
			if got := accepts(t, trusting(all[c.caller]), all[c.server]); got != c.want {
				t.Errorf("by %s, CA %d accepts a server of CA %d: %t", way, c.caller, c.server, got)
			}
		}
		// Anybody can present the cluster's CA beside a certificate that it has not signed.
		stranger.Links = append(stranger.Links, all[0].Cert)
		if accepts(t, trusting(all[0]), stranger) {
			t.Errorf("by %s, another cluster's server is accepted", way)
		}
	}
}
