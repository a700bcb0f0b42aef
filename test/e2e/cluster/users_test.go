//go:build e2e && linux

package cluster_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

// The server has the rights that berth-server.service gives it: a user of its own, and no capabilities.
func TestAServerWithoutATokenOrPrivilegesTellsItsCallersApart(t *testing.T) {
	const root, own, other = "0", "4780", "5"
	h := lab.NewHost(t, "host")
	dir, err := os.MkdirTemp("", "berth-users") // other users cannot enter t.TempDir
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	must(t, os.Chmod(dir, 0o777))
	berth := filepath.Join(dir, "berth")
	h.Run("cp", lab.Build(t, "./cmd/berth"), berth)
	setpriv := lab.Peer(t, "setpriv")
	as := func(uid, command string) []string {
		return append([]string{"--reuid", uid, "--regid", uid, "--clear-groups", "--bounding-set=-all", "--no-new-privs", berth}, strings.Fields(command)...)
	}
	h.Start(setpriv, as(own, "server --data "+dir+"/data")...).Await("msg=ready")
	must(t, os.WriteFile(dir+"/berth.yaml", []byte("ranges: [{name: default, ports: 7000-7099}, {name: sidecar, ports: 21000-21099}]"), 0o644))
	h.Run(setpriv, as(root, "apply -f "+dir+"/berth.yaml")...)
	h.Run(setpriv, as(own, "nodes add n1 --address 127.0.0.1")...)

	// A sidecar needs a claim, an identity, and its inbound listener from xDS.
	const meshed = "run --node n1 --unguarded --service db --port p --sidecar -- true"
	h.Run(setpriv, as(root, meshed)...)
	if nodes := h.Run(setpriv, as(other, "nodes")...); !strings.Contains(nodes, "n1") {
		t.Errorf("another user read %q", nodes)
	}
	for _, command := range []string{"ranges remove default", "token list", meshed} {
		if _, err := h.Output(setpriv, as(other, command)...); err == nil || !strings.Contains(err.Error(), "the caller is uid "+other) {
			t.Errorf("%s, as another user: got %v", command, err)
		}
	}
	token := h.Run(setpriv, as(root, "token create db --role workload --service db")...)
	h.Env = append(h.Env, "BERTH_TOKEN="+strings.TrimSpace(token))
	h.Run(setpriv, as(other, meshed)...)
}
