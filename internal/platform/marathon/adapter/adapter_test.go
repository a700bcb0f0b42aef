package adapter_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/store"
	marathon "github.com/berth/berth/internal/platform/marathon/adapter"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/marathontest"
	"github.com/berth/berth/internal/testkit/servertest"
)

type fixture struct {
	t       *testing.T
	berth   *servertest.Server
	master  *marathontest.Master
	adapter *marathon.Adapter
	log     strings.Builder
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func serve(t *testing.T, master http.Handler) string {
	server := httptest.NewServer(master)
	t.Cleanup(server.Close)
	return server.URL
}

func start(t *testing.T) *fixture {
	f := &fixture{t: t, berth: servertest.StartWith(t, servertest.Options{AdminSecret: "admin"}), master: &marathontest.Master{}}
	masters, err := marathon.NewMasters(marathon.Access{URLs: []string{serve(t, f.master)}})
	must(t, err)
	f.adapter = marathon.New(marathon.Config{
		Berth:   f.berth.ClientFor(t, f.berth.Token(t, api.Token{Name: "marathon", Role: api.RoleAdapter})),
		Masters: masters, Poll: time.Nanosecond, Log: slog.New(slog.NewTextHandler(&f.log, nil)),
		LookUp: func(_ context.Context, host string) ([]netip.Addr, error) {
			if host == "unknown.example" {
				return nil, errors.New("no such host")
			}
			return []netip.Addr{netip.MustParseAddr("fd00::7"), netip.MustParseAddr("10.0.0.7")}, nil
		},
	})
	return f
}

// endpoints writes those of all services as service/name=address.
func (f *fixture) endpoints() string {
	services, err := f.berth.Client.Services(context.Background(), client.ServiceOptions{})
	must(f.t, err)
	var all []string
	for _, s := range services {
		for _, e := range s.Endpoints {
			all = append(all, fmt.Sprintf("%s/%s=%s:%d", s.Name, e.Name, e.Address, e.Port))
		}
	}
	return strings.Join(all, " ")
}

// expect gives Marathon these apps and checks the endpoints after a pass.
func (f *fixture) expect(want string, apps ...string) {
	f.t.Helper()
	f.master.SetApps(apps...)
	f.expectAfterSync(want)
}

func (f *fixture) expectAfterSync(want string) {
	f.t.Helper()
	_, err := f.adapter.Sync(f.t.Context())
	if err != nil {
		_, err = f.adapter.Sync(f.t.Context())
	}
	if got := f.endpoints(); got != want {
		f.t.Errorf("got  %s\nwant %s\nerror: %v\nlog: %s", got, want, err, f.log.String())
	}
}

func (f *fixture) await(want string) {
	f.t.Helper()
	lab.Eventually(f.t, "the endpoints are "+want, func() error {
		if got := f.endpoints(); got != want {
			return errors.New(got)
		}
		return nil
	})
}

// app returns app /a with these further fields and tasks.
func app(fields string, tasks ...string) string {
	return `{"id":"/a",` + fields + `,"tasks":[` + strings.Join(tasks, ",") + `]}`
}

// task returns a running task on 10.0.0.1, with the address 192.168.0.9. Later fields win.
func task(id, ports, fields string) string {
	return fmt.Sprintf(`{"id":%q,"host":"10.0.0.1","state":"TASK_RUNNING","ipAddresses":[{"ipAddress":"192.168.0.9"}],"ports":[%s]%s}`, id, ports, fields)
}

func TestWhatIsDialled(t *testing.T) {
	const (
		two     = `[{"containerPort":80,"servicePort":10001},{"containerPort":443,"hostPort":0,"servicePort":10002}]`
		bridge  = `"networks":[{"mode":"container/bridge"}],"container":{"portMappings":` + two + `}`
		overlay = `"networks":[{"mode":"container"}],"container":{"portMappings":` + two + `}`
	)
	f := start(t)
	for _, c := range []struct{ name, app, want string }{
		{"host mode with ports", app(`"ports":[10001,10002]`, task("1", "31001,31002", "")), "a/port0=10.0.0.1:31001 a/port1=10.0.0.1:31002"},
		{"host mode with definitions", app(`"portDefinitions":[{"port":10001,"name":"web"}]`, task("1", "31001", "")), "a/web=10.0.0.1:31001"},
		{"omitted ports are one", app(`"cpus":1`, task("1", "31003", "")), "a/port0=10.0.0.1:31003"},
		{"an empty list is none", app(`"portDefinitions":[]`, task("1", "", "")), ""},
		{"old bridge, with a task address", app(`"ports":[10001,10002],"container":{"docker":{"network":"BRIDGE","portMappings":`+two+`}}`, task("1", "31001,31002", "")), "a/port0=10.0.0.1:31001 a/port1=10.0.0.1:31002"},
		{"USER with ipAddress", app(`"ipAddress":{},"container":{"docker":{"network":"USER","portMappings":`+two+`}}`, task("1", "31002", "")), "a/port0=192.168.0.9:80 a/port1=192.168.0.9:443"},
		{"USER without ipAddress", app(`"container":{"docker":{"network":"USER","portMappings":`+two+`}}`, task("1", "31002", "")), "a/port0=192.168.0.9:80 a/port1=10.0.0.1:31002"},
		{"discovery ports", app(`"ipAddress":{"discovery":{"ports":[{"number":8080,"name":"http"}]}}`, task("1", "", "")), "a/http=192.168.0.9:8080"},
		{"a port that only a label names", app(`"ipAddress":{},"labels":{"traefik.enable":"true","traefik.port":"81"}`, task("1", "", "")), "a/label-81=192.168.0.9:81"},
		{"a label that names the service port", app(`"ports":[10001],"labels":{"traefik.enable":"true","traefik.port":"10001"}`, task("1", "31001", "")), "a/port0=10.0.0.1:31001"},
		{"new bridge", app(bridge, task("1", "31001,31002", "")), "a/port0=10.0.0.1:31001 a/port1=10.0.0.1:31002"},
		{"container mode", app(overlay, task("1", "31002", "")), "a/port0=192.168.0.9:80 a/port1=10.0.0.1:31002"},
		{"no address yet", app(overlay, task("1", "31002", `,"ipAddresses":[]`)), "a/port1=10.0.0.1:31002"},
		{"a second address", app(overlay+`,"labels":{"traefik.ipAddressIdx":"1"}`, task("1", "31002", `,"ipAddresses":[{},{"ipAddress":"192.168.1.9"}]`)), "a/port0=192.168.1.9:80 a/port1=10.0.0.1:31002"},
		{"dial container, with passthrough", app(`"labels":{"berth.dial":"container"},"networks":[{"mode":"container"}],"container":{"portMappings":[{"containerPort":0,"hostPort":0}]}`, task("1", "31005", "")), "a/port0=192.168.0.9:31005"},
		{"dial service", app(bridge+`,"labels":{"berth.dial":"service"}`, task("1", "31001,31002", "")), "a/port0=10.0.0.1:10001 a/port1=10.0.0.1:10002"},
		{"dial host", app(`"labels":{"berth.dial":"host"},"ipAddress":{},"container":{"docker":{"network":"USER","portMappings":[{"containerPort":80,"hostPort":0}]}}`, task("1", "31002", "")), "a/port0=10.0.0.1:31002"},
		{"dial nonsense", app(bridge+`,"labels":{"berth.dial":"up"}`, task("2", "31001,31002", "")), ""},
		{"a host name", app(`"ports":[0]`, task("1", "31001", `,"host":"agent.example"`), task("2", "31002", `,"host":"unknown.example"`)), "a/port0=10.0.0.7:31001"},
		{"no state", app(`"ports":[0]`, task("1", "1", `,"state":"","stagedAt":"x","startedAt":"x"`), task("2", "2", `,"state":"","stagedAt":"x"`)), "a/port0=10.0.0.1:1"},
		{"tasks that do not run", app(`"ports":[0]`, task("1", "1", `,"state":"TASK_KILLING"`), task("2", "", `,"state":"TASK_STAGING"`), task("3", "3", `,"state":"TASK_FAILED"`)), ""},
	} {
		t.Log(c.name)
		f.expect(c.want, c.app)
	}
	for _, reported := range []string{"not host, container or service", "no such host"} {
		if !strings.Contains(f.log.String(), reported) {
			t.Errorf("the log lacks %q:\n%s", reported, f.log.String())
		}
	}
}

func TestTheReportedCluster(t *testing.T) {
	text, err := os.ReadFile(lab.Shared(t, "cases/marathon-apps.json"))
	must(t, err)
	f := start(t)
	f.master.Answer(http.StatusOK, string(text))
	f.expectAfterSync("bridged/http=10.0.0.1:32001 bridged/http=10.0.0.2:32417 mixed/http=192.168.7.9:80 mixed/https=10.0.0.3:31001 mixed/admin=10.0.0.3:31002 per-task/http=192.168.7.4:8080")
}

func TestRecordedRepliesGiveNoServicePort(t *testing.T) {
	paths, err := filepath.Glob(filepath.Join(lab.Shared(t, "corpus/marathon"), "*apps.json"))
	must(t, err)
	f := start(t)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		must(t, err)
		f.master.Answer(http.StatusOK, string(text))
		_, err = f.adapter.Sync(t.Context())
		must(t, err)
		claims, err := f.berth.Client.Claims(t.Context(), api.ClaimFilter{})
		if must(t, err); len(claims) == 0 {
			t.Errorf("%s gave no claim:\n%s", path, f.log.String())
		}
		for _, c := range claims {
			if p := c.Ports[0]; p.HostPort != 0 && int(p.HostPort) == int(p.ServicePort) {
				t.Errorf("%s: %s is published on its service port", path, c.Name)
			}
		}
	}
}

func TestHealthAndReadiness(t *testing.T) {
	const (
		checked, alive, dead = `"ports":[0],"healthChecks":[{}]`, `,"healthCheckResults":[{"alive":true}]`, `,"healthCheckResults":[{"alive":false}]`
		deploying            = `"ports":[0],"readinessChecks":[{"timeoutSeconds":5}],"deployments":[{"id":"d"}]`
		one, two             = "a/port0=10.0.0.1:1", "a/port0=10.0.0.1:2"
	)
	f := start(t)
	f.expect(one, app(checked, task("1", "1", alive), task("2", "2", dead), task("3", "3", "")))
	t.Log("results vanish during an election")
	f.expect(one, app(checked, task("1", "1", `,"healthCheckResults":[null]`), task("2", "2", ""), task("3", "3", "")))
	f.expect(two, app(checked, task("1", "1", dead), task("2", "2", alive)))

	fresh := fmt.Sprintf(`,"startedAt":%q`, time.Now().Format(time.RFC3339))
	tasks := []string{task("2", "2", fresh), task("4", "4", fresh), task("5", "5", `,"startedAt":"2020-01-01T00:00:00Z"`)}
	f.expect(two+" a/port0=10.0.0.1:5", app(deploying, tasks...))
	f.expect(two, app(deploying+`,"readinessCheckResults":[{"taskId":"4","ready":false}]`, tasks[:2]...))
	f.expect(two+" a/port0=10.0.0.1:4", app(deploying+`,"readinessCheckResults":[{"taskId":"4","ready":true}]`, tasks[:2]...))
}

func TestAnOldTaskIsReadByItsOwnVersion(t *testing.T) {
	f := start(t)
	f.master.Versions = map[string]string{"/a/versions/2026-01-01T00:00:00Z": `{"id":"/a","portDefinitions":[{"name":"web"},{"name":"admin"}]}`}
	updated := `"version":"2026-03-01T00:00:00Z","versionInfo":{"lastConfigChangeAt":"2026-02-01T00:00:00Z"},"portDefinitions":[{"name":"admin"},{"name":"web"}]`
	f.expect("a/web=10.0.0.1:1 a/admin=10.0.0.1:2 a/admin=10.0.0.1:3 a/web=10.0.0.1:4",
		app(updated, task("1", "1,2", `,"version":"2026-01-01T00:00:00Z"`), task("2", "3,4", `,"version":"2026-02-01T00:00:00Z"`)))
	if f.log.Len() > 0 {
		t.Errorf("a task from before scaling was taken for an old one: %s", f.log.String())
	}
}

func TestBackendsStayWhenMarathonAnswersBadly(t *testing.T) {
	const want = "a/port0=10.0.0.1:1"
	f := start(t)
	f.expect(want, app(`"ports":[0]`, task("1", "1", "")))
	for _, body := range []string{"", "{}", "<html>", `{"apps":null}`, `{"apps":[{"id":"/a","tas`, `{"apps":[null]}`, `{"apps":[{"id":"/a","tasksRunning":1}]}`, `{"apps":[{"tasks":7,"id":"/a"}]}`} {
		f.master.Answer(http.StatusOK, body)
		f.expectAfterSync(want)
	}
	f.master.Answer(http.StatusBadGateway, `{"apps":[]}`)
	f.expectAfterSync(want)

	f.adapter.Poll = time.Hour
	f.master.SetApps()
	if _, err := f.adapter.Sync(t.Context()); err == nil || f.endpoints() != want {
		t.Errorf("one empty answer was believed: %v", err)
	}
	f.adapter.Poll = time.Nanosecond
	f.expect("")
}

func TestOthersClaimsAndNodesAreLeftAlone(t *testing.T) {
	f := start(t)
	f.berth.AddNode(t, "mine", "10.0.0.1")
	f.berth.AddNode(t, "agent.example", "10.9.9.9")
	f.expect("a/port0=10.0.0.1:1 a/port0=10.0.0.7:2", app(`"ports":[0]`, task("1", "1", ""), task("2", "2", `,"host":"agent.example"`)))
	nodes, err := f.berth.Client.Nodes(t.Context())
	if must(t, err); len(nodes) != 2 || nodes[0].Address.String() != "10.9.9.9" {
		t.Errorf("nodes: %+v", nodes)
	}
	f.adapter.Cluster = "second"
	f.expect("a/port0=10.0.0.1:1 a/port0=10.0.0.7:2")
}

func TestExposeAll(t *testing.T) {
	f := start(t)
	f.adapter.ExposeAll, f.adapter.Domain = true, "example.com"
	f.expect("a/port0=10.0.0.1:3 team_web/port0=10.0.0.1:1 team_web/port1=10.0.0.1:2",
		`{"id":"/team/web","ports":[0,0],"labels":{"DCOS_OPTIONS":"secret"},"tasks":[`+task("team_web.1", "1,2", "")+`]}`,
		app(`"labels":{"traefik.enable":"false"}`, task("1", "3", "")))
	req := httptest.NewRequest(http.MethodGet, "/v1/traefik", nil)
	req.Header.Set("Authorization", "Bearer admin")
	reply := httptest.NewRecorder()
	f.berth.API.ServeHTTP(reply, req)
	if got := reply.Body.String(); strings.Count(got, "rule") != 1 || !strings.Contains(got, "Host(`team-web.example.com`)") || !strings.Contains(got, `[{"url":"http://10.0.0.1:1"}]`) {
		t.Errorf("got %s", got)
	}
	claim, err := f.berth.Client.Claim(t.Context(), "team_web.1")
	if text, _ := json.Marshal(claim); err != nil || strings.Contains(string(text), "secret") {
		t.Errorf("got %s, %v", text, err)
	}
}

func TestRunFollowsEventsOrPolls(t *testing.T) {
	leaderless := &marathontest.Master{}
	leaderless.Answer(http.StatusBadGateway, "no leader")
	leaderless.NoEvents = true
	for name, c := range map[string]struct {
		authorization string
		access        marathon.Access
		poll          time.Duration
	}{
		"events, by a standby's redirect": {"Basic dXNlcjpwdw==", marathon.Access{User: "user", Password: "pw"}, time.Hour},
		"polling":                         {"token=abc", marathon.Access{Token: func() (string, error) { return "abc", nil }}, 10 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t)
			leader := &marathontest.Master{Authorization: c.authorization, NoEvents: c.poll < time.Hour}
			standby := &marathontest.Master{Authorization: c.authorization, Leader: serve(t, leader)}
			c.access.URLs = []string{serve(t, leaderless), serve(t, standby)}
			masters, err := marathon.NewMasters(c.access)
			must(t, err)
			done := make(chan error)
			go func() {
				done <- marathon.New(marathon.Config{Berth: f.berth.Client, Masters: masters, Poll: c.poll, Log: slog.New(slog.DiscardHandler)}).Run(t.Context())
			}()
			t.Cleanup(func() { must(t, <-done) })
			for _, port := range []string{"1", "2", "3"} {
				standby.SetApps(app(`"ports":[0]`, task(port, port, "")))
				leader.SetApps()
				f.await("a/port0=10.0.0.1:" + port)
			}
		})
	}
}

func TestNodesAreReportedAfterARestore(t *testing.T) {
	f := start(t)
	f.expect("a/port0=10.0.0.1:1", app(`"ports":[0]`, task("1", "1", "")))
	f.berth.AddNode(t, "unrelated", "10.9.9.9")
	backup, err := f.berth.Store.(*store.Store).Backup(t.Context())
	must(t, err)
	restored := servertest.OpenStore(t)
	must(t, restored.Restore(t.Context(), backup, false, func(int) {}))
	f.berth = servertest.StartWith(t, servertest.Options{Store: restored})
	f.adapter.Berth = f.berth.Client

	f.master.SetApps(app(`"ports":[0]`, task("2", "2", "")))
	_, err = f.adapter.Sync(t.Context())
	must(t, err)
	nodes, err := f.berth.Client.Nodes(t.Context())
	if must(t, err); len(nodes) != 2 || nodes[0].Status.Recovering || !nodes[1].Status.Recovering {
		t.Errorf("only the adapter's node should take claims again: %+v", nodes)
	}
	// Endpoints are served once every node has reported.
	_, err = f.berth.Client.RecoverNode(t.Context(), "unrelated", false)
	must(t, err)
	f.expectAfterSync("a/port0=10.0.0.1:2")
}
