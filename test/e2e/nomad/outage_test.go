//go:build e2e && linux

package nomad_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

// The steps here follow the manual's recipe, and try deploys with parts of Berth down.

// refusesToRoll checks that the sidecars which the DMZ is calling are not replaced.
func (c *recipe) refusesToRoll(t *testing.T, cause string) {
	t.Helper()
	c.refused(t, "", cause, "job", "run", "-detach", c.meshedJob(t, "many", "", 3, `meta { release = "2" }`))
	job, _, err := c.api.Jobs().Info("many", nil)
	if must(t, err); *job.Version != 0 {
		t.Errorf("Nomad has version %d", *job.Version)
	}
}

func (c *recipe) awaitAdapters(t *testing.T, want string) {
	t.Helper()
	lab.Eventually(t, "sync's report", func() error { return contains(c.run(t, c.berth, "adapters"), want) })
}

func (c *recipe) agentDown(t *testing.T) {
	c.agent.Stop()
	c.awaitAdapters(t, "is down")
	c.refusesToRoll(t, "the agent of node n1 is down")

	_, c.agent = c.follow(t, c.nodes[0], c.agentLine)
	c.awaitAdapters(t, "in step")
	c.run(t, c.nomad, "job", "run", "-detach", c.meshedJob(t, "later", "", 1))
	c.isSidecar(t, c.sidecars(t, "later", 1)[0])
}

func (c *recipe) syncDown(t *testing.T) {
	c.serve.Stop()
	c.refusesToRoll(t, "connection refused")
	c.run(t, "env", directly, c.nomad, "job", "run", "-detach", c.meshedJob(t, "round", "21201", 1))
	round := c.sidecars(t, "round", 1)[0]
	c.isPrivate(t, round)

	line := directly + " " + strings.TrimSuffix(strings.TrimSpace(c.serveLine), " &")
	c.servers.Start("bash", "-c", `cd "$0" && exec env `+strings.Replace(line, "serve", "proxy", 1), c.dir).Await("proxy ready")
	c.refusesToRoll(t, "is mended: sync (adapter nomad.default")
	must(t, contains(c.run(t, "sh", "-c", `"$0" job run -detach "$1" 2>&1`, c.nomad, c.plainJob(t, "unsynced", "")), "Berth cannot publish them now"))
	c.isPrivate(t, c.plainPorts(t, "unsynced")...)

	line, _, _ = strings.Cut(line, "--listen")
	_, c.sync = c.follow(t, c.servers, strings.Replace(line, "serve", "sync", 1)+" &")
	c.isSidecar(t, round)
	lab.Eventually(t, "doctor to report the job that went round the proxy", func() error {
		out, err := c.servers.Output(c.berth, "doctor")
		return errors.Join(err, contains(out, `Nomad job "round"`), contains(out, "Nomad ignores sidecar port 21201"))
	})
}

func (c *recipe) serverDown(t *testing.T) {
	c.berthServer.Kill()
	c.refusesToRoll(t, "Berth's servers cannot be used")
	c.sync.Kill()
	c.agent.Kill()
	c.run(t, c.nomad, "job", "run", "-detach", c.plainJob(t, "alone", ""))
	c.isPrivate(t, c.plainPorts(t, "alone")...)
}
