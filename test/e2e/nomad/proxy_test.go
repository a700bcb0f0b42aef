//go:build e2e && linux

package nomad_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/internal/testkit/lab"
)

// The steps here follow the manual's recipe, so NOMAD_ADDR is the proxy's.

const directly = "NOMAD_ADDR=https://10.1.0.9:4646"

// sidecarTask has the test's program stand in for a sidecar. A shell works out its port.
func sidecarTask(port string) string {
	return fmt.Sprintf(`sidecar_task {
  driver = "raw_exec"
  config {
    command = "/bin/sh"
    args    = ["-c", "exec ${var.app} serve %s"]
  }
}`, port)
}

// jobWith returns a job whose one group has these blocks, and a task that serves on 8080.
func jobWith(name, blocks string) string {
	return fmt.Sprintf(`
variable "app" {}
job %q {
  group "g" {
    %s
    task "t" {
      driver = "raw_exec"
      config {
        command = var.app
        args    = ["serve", "8080"]
      }
    }
  }
}`, name, blocks)
}

// meshedJob writes a job whose sidecars listen on a port, or on any for "". More goes into its group.
func (c *cluster) meshedJob(t testing.TB, name, port string, count int, more ...string) string {
	task := sidecarTask(fmt.Sprintf("$(printenv NOMAD_PORT_connect_proxy_%s || printenv NOMAD_PORT_%s)", name, port))
	return c.write(t, name+".nomad.hcl", jobWith(name, fmt.Sprintf(`
    count = %d
    %s
    network { mode = "bridge" }
    service {
      name = %q
      port = "8080"
      connect {
        sidecar_service { port = %q }
        %s
      }
    }`, count, strings.Join(more, "\n"), name, port, task)))
}

// refused checks that nomad fails with these words. Settings are added to its environment.
func (c *cluster) refused(t *testing.T, settings, want string, args ...string) {
	t.Helper()
	out, err := c.servers.Output("env", slices.Concat(strings.Fields(settings), []string{c.nomad}, args)...)
	if err == nil || !strings.Contains(out+err.Error(), want) {
		t.Errorf("nomad %v printed %q and %v, want a failure with %q", args, out, err, want)
	}
}

func (c *cluster) proxyKeepsTheJob(t *testing.T) {
	file := filepath.Join(c.dir, "count-dash.nomad.hcl")
	// A plan that would place or stop anything exits with 1.
	if plan := c.run(t, c.nomad, "job", "plan", file); strings.Contains(plan, "+/-") {
		t.Errorf("the plan has a change:\n%s", plan)
	}
	must(t, contains(c.run(t, c.nomad, "job", "validate", file), "successful"))
	if source := c.run(t, c.nomad, "job", "inspect", "-hcl", "count-dash"); strings.TrimSpace(source) != strings.TrimSpace(c.run(t, "cat", file)) {
		t.Errorf("the source became\n%s", source)
	}
}

func (c *cluster) proxyPassesThrough(t *testing.T) {
	allocations, _, err := c.api.Allocations().List(&nomadapi.QueryOptions{Filter: `TaskGroup == "dashboard" and ClientStatus == "running"`})
	must(t, err)
	id := allocations[0].ID
	must(t, contains(c.run(t, c.nomad, "alloc", "exec", "-i=false", "-task", "dashboard", id, "/usr/bin/printenv", "NOMAD_ALLOC_ID"), id))

	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	proxy := c.securedAPI(t, "https://10.1.0.9:4656")
	_, before, err := proxy.Namespaces().List(nil)
	must(t, err)
	blocked := make(chan error, 1)
	go func() {
		after, _, err := proxy.Namespaces().List((&nomadapi.QueryOptions{WaitIndex: before.LastIndex}).WithContext(ctx))
		blocked <- errors.Join(err, contains(fmt.Sprint(len(after)), "2"))
	}()
	events, err := proxy.EventStream().Stream(ctx, map[nomadapi.Topic][]string{nomadapi.TopicNodePool: {"later"}}, 0, nil)
	must(t, err)
	c.run(t, c.nomad, "node", "pool", "apply", c.write(t, "pool.hcl", `node_pool "later" {}`))
	if got := <-events; got == nil || got.Err != nil || got.Events[0].Key != "later" {
		t.Errorf("the stream gave %+v", got)
	}
	c.run(t, c.nomad, "namespace", "apply", "later")
	must(t, <-blocked)
}

func (c *cluster) proxyRefuses(t *testing.T) {
	free, taken := c.meshedJob(t, "free", "21200", 1), c.meshedJob(t, "taken", "21111", 1)
	reader := c.nomadTokenFor(t, "reader", `namespace "default" { policy = "read" }`)
	c.refused(t, "", "21200", "job", "plan", "-verbose", free) // it exits with 1 for a placement
	must(t, contains(c.run(t, c.berth, "nomad", "rewrite", "--dry-run", free), `"Value": 21200`))
	c.refused(t, reader, "Permission denied", "job", "run", free)
	c.refused(t, "", "job does not exist", "job", "run", "-check-index", "7", free)
	for _, verb := range []string{"run", "plan", "validate"} {
		c.refused(t, "", `berth: group "g"`, "job", verb, taken)
	}
	// Who may not submit a job learns nothing of the others.
	c.refused(t, reader, "Permission denied", "job", "run", taken)
	c.refused(t, "NOMAD_CLIENT_CERT= NOMAD_CLIENT_KEY=", "certificate required", "job", "status")
	if held := c.reserved(t); held != "21111 21112" {
		t.Errorf("%s are reserved", held)
	}
}

func (c *cluster) reserved(t *testing.T) string {
	var numbers []string
	for _, line := range strings.Split(strings.TrimSpace(c.run(t, c.berth, "reservations")), "\n")[1:] {
		numbers = append(numbers, strings.Fields(line)[1])
	}
	slices.Sort(numbers)
	return strings.Join(numbers, " ")
}

func (c *cluster) awaitReserved(t *testing.T, want ...string) {
	t.Helper()
	lab.Eventually(t, "the reservations", func() error {
		if got := c.reserved(t); got != strings.Join(want, " ") {
			return fmt.Errorf("they are %s, want %s", got, want)
		}
		return nil
	})
}

func (c *cluster) proxyReverts(t *testing.T) {
	run := func(setting, name, port, class string) {
		constraint := fmt.Sprintf("constraint {\n attribute = \"${node.class}\"\n value = %q\n}", class)
		c.run(t, "env", setting, c.nomad, "job", "run", "-detach", c.meshedJob(t, name, port, 0, constraint))
	}
	has := func(name, number string) {
		t.Helper()
		must(t, contains(c.run(t, c.nomad, "job", "inspect", name), `"Value": `+number))
	}
	const proxied = "NOMAD_ADDR=https://10.1.0.9:4656"
	run(proxied, "a", "21200", "edge")
	run(proxied, "a", "21201", "edge")
	c.awaitReserved(t, "21111", "21112", "21201")
	run(proxied, "b", "21200", "edge")
	c.refused(t, "", `21200 is held by reservation "nomad.b.`, "job", "revert", "-detach", "a", "0")
	c.refused(t, c.nomadTokenFor(t, "onlooker", `namespace "default" { policy = "read" }`), "Permission denied", "job", "revert", "-detach", "a", "0")
	c.refused(t, "", "can't revert to current version", "job", "revert", "-detach", "a", "1")
	has("a", "21201")

	// On other nodes, the other job is not in the way.
	run(proxied, "b", "21200", "core")
	lab.Eventually(t, "the revert", func() error { // sync may still be storing the other job's former constraints
		_, err := c.servers.Output(c.nomad, "job", "revert", "-detach", "a", "0")
		return err
	})
	has("a", "21200")

	// A version from before Berth gets its number.
	run(directly, "old", "21202", "edge")
	run(proxied, "old", "21203", "edge")
	c.run(t, c.nomad, "job", "revert", "-detach", "old", "0")
	has("old", "21202")
	c.awaitReserved(t, "21111", "21112", "21200", "21200", "21202")
}

// sidecars waits until a service has some sidecars that listen, and returns their addresses.
func (c *cluster) sidecars(t *testing.T, service string, count int) (addresses []string) {
	lab.Eventually(t, "the sidecars of "+service, func() error {
		all, err := c.catalog(service + "-sidecar-proxy")
		addresses = nil
		for _, i := range all {
			addresses, err = append(addresses, i.address()), errors.Join(err, connects(c.nodes[0], i.address()))
		}
		if err != nil || len(all) != count {
			return fmt.Errorf("they are %v: %w", addresses, errors.Join(err, c.events()))
		}
		return nil
	})
	return addresses
}
