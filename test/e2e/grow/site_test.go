//go:build e2e && linux

// Package grow_test takes hosts from berth up to a cluster, as the manual says, and then breaks them.
package grow_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// site has hosts at 10.0.0.21 and up, a router, and behind that the office and an outsider.
type site struct {
	t                testing.TB
	lan              *lab.Network
	office, outsider *lab.Host
	// bin has berth and arena, and examples are those of the manual's page, by their first line.
	bin      string
	examples map[string]string
}

func newSite(t testing.TB) *site {
	router := lab.NewHost(t, "router")
	router.Forward()
	s := &site{t: t, lan: router.NewBridge("10.0.0.1/24"), examples: map[string]string{}}
	behind := func(name, network string) *lab.Host {
		h := lab.NewHost(t, name)
		router.NewBridge(network+".1/24").Join(h, network+".2/24")
		h.Route("0.0.0.0/0", network+".1")
		return h
	}
	s.office, s.outsider = behind("office", "10.1.0"), behind("outsider", "198.51.100")

	s.bin = publicDir(t)
	s.install()
	router.Run("cp", lab.Build(t, "./test/peers/echo"), s.bin+"/echo-server")
	must(t, os.WriteFile(s.bin+"/arena", []byte("#!/bin/sh\necho-server $BERTH_PORT_ADMIN &\nexec echo-server $BERTH_PORT_GAME\n"), 0o755))

	page, err := os.ReadFile(filepath.Join(lab.Root(t), "docs", "cluster.md"))
	must(t, err)
	for _, block := range regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		first, _, _ := strings.Cut(block[1], "\n")
		s.examples[first] = block[1]
	}
	return s
}

// publicDir is one that the workloads' user can enter.
func publicDir(t testing.TB) string {
	dir := t.TempDir()
	must(t, os.Chmod(dir, 0o755))
	must(t, os.Chmod(filepath.Dir(dir), 0o755))
	return dir
}

// install puts a new file in the place of berth, as a package does.
func (s *site) install() {
	must(s.t, exec.Command("cp", lab.Build(s.t, "./cmd/berth"), s.bin+"/berth.new").Run())
	must(s.t, os.Rename(s.bin+"/berth.new", s.bin+"/berth"))
}

// steps returns the three commands with which the production page starts.
func (s *site) steps() (begin, invite, join string) {
	page, err := os.ReadFile(filepath.Join(lab.Root(s.t), "docs", "production.md"))
	must(s.t, err)
	lines := strings.Split(strings.SplitN(string(page), "```sh\n", 2)[1], "\n")
	return lines[0], lines[1], lines[2]
}

// host has a name and a home of its own, with the manual's two files.
type host struct {
	*lab.Host
	site          *site
	address, home string
	link          *lab.Link
	berth         *lab.Process
}

func (s *site) host(n int) *host {
	h := &host{Host: lab.NewHost(s.t, fmt.Sprint("edge-", n)), site: s, address: fmt.Sprint("10.0.0.", 20+n), home: publicDir(s.t)}
	h.link = s.lan.Join(h.Host, h.address+"/24")
	h.Route("0.0.0.0/0", "10.0.0.1")
	h.Env = append(h.Env, "HOME="+h.home, "XDG_STATE_HOME=", "PATH="+s.bin+":"+os.Getenv("PATH"))
	for _, file := range []string{"berth.yaml", "games.yaml"} {
		h.write(file, s.examples["# "+file])
	}
	return h
}

func (h *host) write(file, text string) {
	must(h.site.t, os.WriteFile(filepath.Join(h.home, file), []byte(text), 0o644))
}

func (h *host) data() string { return h.home + "/.local/state/berth" }

func (h *host) shell(script string) *exec.Cmd {
	cmd := h.Command("unshare", "--uts", "sh", "-ec", "hostname "+h.Name+"\n"+script)
	cmd.Dir = h.home
	return cmd
}

func (h *host) try(script string) (string, error) { return h.OutputCmd(h.shell(script)) }

func (h *host) run(script string) string {
	h.site.t.Helper()
	out, err := h.try(script)
	if err != nil {
		h.site.t.Fatalf("%s on %s: %v\n%s", script, h.Name, err, out)
	}
	return out
}

// refuses runs a script that must fail with a text.
func (h *host) refuses(script, text string) {
	h.site.t.Helper()
	if out, err := h.try(script); err == nil || !strings.Contains(out+err.Error(), text) {
		h.site.t.Fatalf("%.60s on %s should fail with %q: %v\n%s", script, h.Name, text, err, out)
	}
}

// await waits until a script succeeds, and its output matches.
func (h *host) await(script, pattern string) {
	h.site.t.Helper()
	lab.Eventually(h.site.t, fmt.Sprintf("%s on %s to print %s", script, h.Name, pattern), func() error {
		out, err := h.try(script + " 2>&1")
		if err == nil && !regexp.MustCompile("(?m)"+pattern).MatchString(out) {
			err = fmt.Errorf("it prints:\n%s", out)
		}
		return err
	})
}

func (h *host) launch(command string) { h.berth = h.StartCmd(h.shell("exec " + command)) }

func (h *host) up(command string) {
	h.site.t.Helper()
	h.launch(command)
	h.berth.Await("Berth is up")
}

func (h *host) invite(command string) string {
	h.site.t.Helper()
	return regexp.MustCompile(`berth_invite_\S+`).FindString(h.run(command))
}

// crash ends everything on the host, and takes what a reboot takes.
func (h *host) crash() {
	h.berth.Kill()
	h.run(`rm -rf "$BERTH_RUN_DIR"/*; ` + lab.Peer(h.site.t, "nft") + " flush ruleset; berth firewall restore --data " + h.data())
}

func list[T any](h *host, command string) ([]T, error) {
	var all api.List[T]
	out, err := h.try(command + " -o json 2>/dev/null")
	if err == nil {
		err = json.Unmarshal([]byte(out), &all)
	}
	return all.Items, err
}

// awaitServers waits until the host knows of these servers and no others, all up, and returns their leader.
func (h *host) awaitServers(want ...*host) (leader *host) {
	h.site.t.Helper()
	lab.Eventually(h.site.t, fmt.Sprint(len(want), " servers"), func() error {
		servers, err := list[api.Server](h, "berth servers")
		leader = nil
		for _, s := range servers {
			i := slices.IndexFunc(want, func(h *host) bool { return h.Name == s.Name })
			if i < 0 || s.Member.Away || s.Member.Role == api.Learner || s.Version == "" {
				return fmt.Errorf("there is %+v", s)
			} else if s.Member.Role == api.Leader {
				leader = want[i]
			}
		}
		if len(servers) != len(want) || leader == nil {
			return fmt.Errorf("there are %+v: %w", servers, err)
		}
		return nil
	})
	return leader
}

// grow makes a cluster of this many servers, with a file of workloads or none.
func (s *site) grow(servers int, file string) (hosts []*host) {
	for n := 1; n <= servers; n++ {
		h := s.host(n)
		if hosts = append(hosts, h); n == 1 {
			h.up("berth up -f berth.yaml --cluster")
		} else {
			h.up("berth up " + file + " --join " + hosts[0].invite("berth invite --as server"))
		}
		hosts[0].awaitServers(hosts...)
	}
	return hosts
}

// games waits for the host's two arenas, and returns their claims.
func (h *host) games() (claims []api.Claim) {
	h.site.t.Helper()
	lab.Eventually(h.site.t, "the arenas of "+h.Name, func() (err error) {
		claims, err = list[api.Claim](h, "berth claims --service arena --node "+h.Name)
		if err == nil && (len(claims) != 2 || !h.serves(claims)) {
			err = fmt.Errorf("they do not answer: %+v", claims)
		}
		return err
	})
	return claims
}

// sameGames is games for arenas that must be at the numbers that they had.
func (h *host) sameGames(held []api.Claim) []api.Claim {
	h.site.t.Helper()
	now := h.games()
	if !slices.EqualFunc(held, now, func(a, b api.Claim) bool { return h.endpoint(a, "game") == h.endpoint(b, "game") }) {
		h.site.t.Errorf("%s had %+v, and now has %+v", h.Name, held, now)
	}
	return now
}

func (h *host) endpoint(c api.Claim, port string) string {
	p, _ := c.Port(port)
	return fmt.Sprint(h.address, ":", p.HostPort)
}

// serves reports whether anybody reaches the games, and the office their admin ports.
func (h *host) serves(claims []api.Claim) bool {
	return !slices.ContainsFunc(claims, func(c api.Claim) bool {
		return !connects(h.site.outsider, h.endpoint(c, "game"), time.Second) || !connects(h.site.office, h.endpoint(c, "admin"), time.Second)
	})
}

func connects(from *lab.Host, address string, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}
