// Package oidctest runs an independent OpenID Connect provider, the npm package oidc-provider.
package oidctest

import (
	_ "embed"
	"encoding/json"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

//go:embed provider.mjs
var script []byte

// The provider's one client.
const (
	ClientID     = "berth"
	ClientSecret = "the-client-secret"
)

// Options describe a provider.
type Options struct {
	// Issuer is also where it listens. Berth is the address of the servers.
	Issuer, Berth string
	// CertFile and KeyFile are for an Issuer with https.
	CertFile, KeyFile string
}

// Command returns one that runs a provider with a new key. It prints "listening" once it does.
func Command(t testing.TB, o Options) *exec.Cmd {
	t.Helper()
	path := filepath.Join(t.TempDir(), "provider.mjs")
	check(t, os.WriteFile(path, script, 0o600))
	options, err := json.Marshal(map[string]string{
		"module": lab.PeerFile(t, "oidc/node_modules/oidc-provider/lib/index.js"), "issuer": o.Issuer, "redirect": o.Berth + api.SignedInPath,
		"clientID": ClientID, "clientSecret": ClientSecret, "certFile": o.CertFile, "keyFile": o.KeyFile,
	})
	check(t, err)
	return exec.CommandContext(t.Context(), lab.Peer(t, "node"), path, string(options))
}

// Answer does what a browser would at an attempt's address, and returns where the provider then sends it.
// The login is NAME[:GROUP...], for NAME@example.com.
func Answer(t testing.TB, address, login string) *url.URL {
	t.Helper()
	jar, err := cookiejar.New(nil)
	check(t, err)
	browser := &http.Client{Jar: jar, CheckRedirect: func(next *http.Request, _ []*http.Request) error {
		if next.URL.Path == api.SignedInPath {
			return http.ErrUseLastResponse
		}
		return nil
	}}
	visit := func(method, address, body string) *http.Response {
		request, err := http.NewRequestWithContext(t.Context(), method, address, strings.NewReader(body))
		check(t, err)
		reply, err := browser.Do(request)
		check(t, err)
		check(t, reply.Body.Close())
		return reply
	}
	form := visit(http.MethodGet, address, "").Request.URL                                         //nolint:bodyclose // visit has
	back, err := visit(http.MethodPost, form.String(), "login="+url.QueryEscape(login)).Location() //nolint:bodyclose // visit has
	check(t, err)
	return back
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
