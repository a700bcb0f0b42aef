package connect

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

// process makes what /proc shows of a unit's process, which has the file "token" in its directory.
func process(t *testing.T, args, environ string) string {
	for _, name := range []string{"BERTH_SERVER", "BERTH_CA_FILE", "BERTH_TOKEN", "BERTH_TOKEN_FILE"} {
		t.Setenv(name, "")
	}
	proc := t.TempDir()
	write(t, proc+"/cmdline", strings.ReplaceAll(args+" ", " ", "\x00"))
	write(t, proc+"/environ", strings.ReplaceAll(environ+" ", " ", "\x00"))
	write(t, proc+"/cwd/token", "the-units\n")
	return proc
}

func TestAUnitsSettingsStandInForMissingFlags(t *testing.T) {
	for _, c := range []struct{ name, args, environ, given, servers, token string }{
		{name: "berth up", args: "berth up --token-file token", servers: "http://127.0.0.1:4780", token: "the-units"},
		{name: "the last of two flags", args: "berth up --token-file gone --listen [::1]:80 --token-file=token", servers: "http://[::1]:80", token: "the-units"},
		{name: "a server on every address", args: "berth server --listen [::]:4790 --tls-cert c", servers: "https://127.0.0.1:4790"},
		{name: "a server on one address", args: "berth server --listen 10.0.0.2:4780 --tls-cert c", servers: "https://10.0.0.2:4780"},
		{name: "an agent", args: "berth agent --server a,b --token-file token", environ: "BERTH_SERVER=c", servers: "a b", token: "the-units"},
		{name: "an agent's variables", args: "berth agent", environ: "BERTH_SERVER=c BERTH_TOKEN_FILE=token", servers: "c", token: "the-units"},
		{name: "the user's own token", args: "berth agent --server a --token-file token", given: "mine", servers: "a", token: "mine"},
		{name: "a process that has yet to become Berth", args: "(berth)"},
	} {
		t.Run(c.name, func(t *testing.T) {
			proc := process(t, c.args, c.environ)
			t.Setenv("BERTH_TOKEN", c.given)
			cfg, err := readUnit("berth.service", proc).Config(Flags{})
			if servers := strings.Join(cfg.Settings().Servers, " "); err != nil || servers != c.servers || cfg.Settings().Token != c.token {
				t.Errorf("got %q with the token %q, %v; want %q with %q", servers, cfg.Settings().Token, err, c.servers, c.token)
			}
		})
	}
}

func TestAUnitInAnotherNetworkNamespaceIsPassedOver(t *testing.T) {
	proc := process(t, "berth up --token-file token", "")
	write(t, proc+"/ns/pid", "")
	if err := os.Symlink("net:[1]", proc+"/ns/net"); err != nil {
		t.Fatal(err)
	}
	if u := readUnit("berth.service", proc); u != (Unit{}) {
		t.Errorf("got %+v", u)
	}
}

func TestOnlyTheCertificateInTheServersFileIsTrusted(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	file := filepath.Join(t.TempDir(), "server.pem")
	caller := http.Client{Transport: &http.Transport{TLSClientConfig: trustOnly(file), DisableKeepAlives: true}}
	for _, c := range []struct {
		cert    []byte
		trusted bool
	}{{[]byte("another"), false}, {server.Certificate().Raw, true}} {
		write(t, file, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.cert})))
		reply, err := caller.Get(server.URL)
		if err == nil {
			_ = reply.Body.Close()
		}
		if (err == nil) != c.trusted {
			t.Errorf("trusted should be %t, but the call gave %v", c.trusted, err)
		}
	}
}
