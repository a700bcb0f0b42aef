// Package compat_test holds the code to what the release promised its users: the
// names that its manual shows, and the data that it stored. All else may change.
package compat_test

import (
	"net/http"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// Each line of commands.txt is a command and its flags. One that takes a value ends in "=".
func TestEveryCommandAndFlagOfTheManualStillExists(t *testing.T) {
	t.Parallel()
	for line := range strings.Lines(string(read(t, "testdata/commands.txt"))) {
		command, _, _ := strings.Cut(strings.TrimSpace(line), " -")
		words := strings.Fields(command)
		help, err := exec.CommandContext(t.Context(), lab.Build(t, "./cmd/"+words[0]), append(words[1:], "--help")...).Output()
		// For a word that it does not know, a program shows the help of the words before it.
		if err != nil || !slices.Contains(namesIn(string(help)), words[len(words)-1]) {
			t.Errorf("the manual shows %s, and this build lacks it: %v", command, err)
			continue
		}
		for _, flag := range strings.Fields(line)[len(words):] {
			if !slices.Contains(flagsIn(string(help)), flag) {
				t.Errorf("the manual shows %s %s, and this build lacks it", command, flag)
			}
		}
	}
}

var (
	nameLine = regexp.MustCompile(`(?m)^(?:Usage|Aliases):\n(.*)`)
	// The groups are the short name, the long name and the value, if the flag takes one.
	flagLine = regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)( \S)?`)
)

// namesIn returns the words by which a command's help calls it.
func namesIn(help string) (names []string) {
	for _, match := range nameLine.FindAllStringSubmatch(help, -1) {
		names = append(names, strings.Fields(strings.ReplaceAll(match[1], ",", ""))...)
	}
	return names
}

func flagsIn(help string) (flags []string) {
	for _, match := range flagLine.FindAllStringSubmatch(help, -1) {
		value := ""
		if match[3] != "" {
			value = "="
		}
		flags = append(flags, match[1]+value, match[2]+value)
	}
	return flags
}

func TestEveryRouteAndParameterOfTheManualStillExists(t *testing.T) {
	t.Parallel()
	present := routesOf(t, servertest.Start(t).URL)
	for line := range strings.Lines(string(read(t, "testdata/routes.txt"))) {
		if route := strings.TrimSpace(line); !slices.Contains(present, route) {
			t.Errorf("the manual shows %s, and this build lacks it", route)
		}
	}
}

// The server refuses a key that it does not know, so this finds a renamed field.
func TestTheRequestsOfTheManualStillWork(t *testing.T) {
	t.Parallel()
	s := servertest.StartWith(t, servertest.Options{AdminSecret: manualSecret})
	for _, r := range []struct{ method, path, body string }{
		{"POST", "apply", `{"ranges":[],"services":[],"prune":false,"pruneServices":false,"dryRun":false}`},
		{"PUT", "ranges/game", `{"ports":"7000-7099","allow":["any"]}`},
		{"PUT", "ranges/tools", `{"ports":"7100-7199"}`},
		{"PUT", "ranges/media", `{"ports":"8000-8999"}`},
		{"PUT", "ranges/sidecar", `{"ports":"21000-21255"}`},
		{"PUT", "nodes/n1", `{"address":"10.0.0.5","publicAddress":"","labels":{},"forwardTo":[]}`},
		{"PUT", "claims/arena-1", `{"node": "n1", "service": "arena", "targetAddress": "10.244.0.3",
			"ports": [{"name": "game", "range": "game", "protocol": "udp", "targetPort": 7654},
				{"name": "rtp", "range": "media", "protocol": "udp", "count": 100},
				{"name": "admin", "hostPort": 7150, "aliases": ["metrics"]},
				{"name": "peer", "policy": "none", "targetPort": 9000}]}`},
		{"PUT", "grants/g", `{"claim":"arena-1","port":"game","from":["198.51.100.7"],"for":"2h","reason":""}`},
		{"PUT", "bans/b", `{"from":["203.0.113.0/24"],"range":"game","for":"24h","reason":""}`},
		{"PUT", "adapters/a", `{"within":"1m","problem":""}`},
		{"PUT", "reservations/any", `{"range":"sidecar"}`},
		{"PUT", "reservations/fixed", `{"hostPort":21111}`},
		{"POST", "tokens", `{"name":"arena","role":"workload","forwardTo":["10.244.1.0/24"],"quotaMiB":64,"managedBy":""}`},
	} {
		request, err := http.NewRequestWithContext(t.Context(), r.method, s.URL+"/v1/"+r.path, strings.NewReader(r.body))
		must(t, err)
		request.Header.Set("Authorization", "Bearer "+manualSecret)
		request.Header.Set("Content-Type", "application/json")
		reply, err := http.DefaultClient.Do(request)
		must(t, err)
		if must(t, reply.Body.Close()); reply.StatusCode > http.StatusCreated {
			t.Errorf("%s /v1/%s gave %s", r.method, r.path, reply.Status)
		}
	}
}

const manualSecret = "an-admin-token-that-only-tests-use"

// These are all the Go names that the manual shows, used as it uses them.
func TestTheGoProgramOfTheManualStillWorks(t *testing.T) {
	t.Parallel()
	s := servertest.StartWith(t, servertest.Options{AdminSecret: manualSecret})
	s.AddRange(t, "game", "7000")
	s.AddNode(t, "n1", "10.0.0.5")
	ctx, request := t.Context(), api.Claim{Name: "arena-1", Node: "n1", Ports: []api.Port{{Name: "game", Range: "game", Protocol: api.UDP}}}

	berth, err := client.New(client.Config{Servers: []string{s.URL}, Token: manualSecret})
	must(t, err)
	claim, err := berth.PutClaim(ctx, request)
	must(t, err)
	request.Name = "arena-2"
	if _, err := berth.PutClaim(ctx, request); api.CodeOf(err) != api.CodeRangeExhausted {
		t.Errorf("a claim in a full range gave %v", err)
	}
	must(t, berth.Release(ctx, claim.Name, claim.UID))
}

// routesOf returns a line for each route and query parameter in the OpenAPI
// document of a server.
func routesOf(t *testing.T, url string) (lines []string) {
	var document struct {
		Paths map[string]map[string]struct {
			Parameters []struct{ Name, In string }
		}
	}
	must(t, getJSON(url+"/openapi.json", "", &document))
	for path, methods := range document.Paths {
		for method, operation := range methods {
			route := strings.ToUpper(method) + " " + path
			lines = append(lines, route)
			for _, p := range operation.Parameters {
				if p.In == "query" {
					lines = append(lines, route+"?"+p.Name)
				}
			}
		}
	}
	return lines
}
