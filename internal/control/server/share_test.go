package server_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/server"
	"github.com/berth/berth/internal/testkit/servertest"
)

func TestABodyIsRefusedBeforeItsEntriesTakeMemory(t *testing.T) {
	s := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret})
	many := func(entry string) string { return strings.Repeat(entry+",", 1000000/(len(entry)+1)) + entry }
	emptyPorts := `{"ports":[` + strings.Repeat("{},", 255) + `{}]}`
	for _, tc := range []struct{ method, path, body, want string }{
		{"PUT", "/v1/claims/a", `{"ports":[` + many("{}") + `]}`, "ports has too many entries; the limit is 256"},
		{"PUT", "/v1/claims/a", `{"\u0070orts":[` + many("null") + `]}`, "ports has too many entries; the limit is 256"},
		{"DELETE", "/v1/claims/a", `{"ports":[` + many("null") + `]}`, "the limit is 256"},
		{"PUT", "/v1/claims/a", `{"ports":[{"aliases":[` + many(`""`) + `]}]}`, "ports[0].aliases has too many"},
		{"PUT", "/v1/claims/a", `{"overlaps":[` + many(`""`) + `]}`, "overlaps has too many"},
		{"PUT", "/v1/claims/a", `{"avoid":"` + many("1") + `"}`, "more spans"},
		{"POST", "/v1/apply", `{"ranges":[` + many("null") + `]}`, "too many entries"},
		{"POST", "/v1/nodes/n1/report", `{"claims":[` + many("null") + `]}`, "most of them empty"},
		{"POST", "/v1/nodes/n1/report", `{"claims":[` + many(emptyPorts) + `]}`, "most of them empty"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := serve(s.API, tc.method, tc.path, strings.NewReader(tc.body))
		runtime.ReadMemStats(&after)
		took := (after.TotalAlloc - before.TotalAlloc) >> 20
		if got.Code != http.StatusUnprocessableEntity || !strings.Contains(got.Body.String(), tc.want) || took > 12 {
			t.Errorf("%s %.40s: got %d %.200s, in %d MiB", tc.path, tc.body, got.Code, got.Body, took)
		}
	}
}

func TestOneTokensStalledRequestsHoldUpNobodyElseAndNoRelease(t *testing.T) {
	s := servertest.StartWith(t, servertest.Options{AdminSecret: "admin"})
	s.AddRange(t, "default", "7000-7099")
	s.AddNode(t, "n1", "10.0.0.1")
	greedy, modest := s.Token(t, api.Token{Name: "greedy", Role: api.RoleWorkload}), s.Token(t, api.Token{Name: "modest", Role: api.RoleWorkload})
	handler := server.New(server.Config{Registry: s.Registry, AdminSecret: func() string { return "admin" }, MaxInFlight: 3})
	call := func(token, method, name string, body io.Reader) int {
		recorder, req := httptest.NewRecorder(), httptest.NewRequest(method, "/v1/claims/"+name, body)
		req.Header.Set("Authorization", "Bearer "+token)
		handler.ServeHTTP(recorder, req)
		return recorder.Code
	}
	claim := func() io.Reader { return strings.NewReader(`{"node":"n1","ports":[{}]}`) }
	own := call(greedy, http.MethodPut, "own", claim())

	// Its bodies never come. The first refusal shows that its lane is full.
	var flood sync.WaitGroup
	body, writer := io.Pipe()
	refused := make(chan int, 1100)
	for range cap(refused) {
		flood.Go(func() { refused <- call(greedy, http.MethodPut, "slow", body) })
	}
	overflow := <-refused
	others, release := call(modest, http.MethodPut, "modest", claim()), call(greedy, http.MethodDelete, "own", nil)
	must(t, writer.Close())
	flood.Wait()
	if own != 201 || overflow != 503 || others != 201 || release != 204 {
		t.Errorf("its own claim got %d, its overflow %d, another's claim %d, and its release %d", own, overflow, others, release)
	}
}
