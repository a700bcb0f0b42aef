package server_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/servertest"
)

type reply struct {
	status int
	header http.Header
	body   string
}

// send makes a request that is written "METHOD PATH BODY", with these headers
// and values. Of a watch it reads the first line.
func send(t *testing.T, s *servertest.Server, request string, headers ...string) reply {
	t.Helper()
	parts := strings.SplitN(request+" ", " ", 3)
	req, err := http.NewRequestWithContext(t.Context(), parts[0], s.URL+parts[1], strings.NewReader(strings.TrimSpace(parts[2])))
	must(t, err)
	for i := 0; i < len(headers); i += 2 {
		if req.Header.Set(headers[i], headers[i+1]); headers[i] == "Host" {
			req.Host = headers[i+1]
		}
	}
	resp, err := http.DefaultClient.Do(req)
	must(t, err)
	defer func() { _ = resp.Body.Close() }()
	var body []byte
	if resp.Header.Get("Content-Type") == "application/x-ndjson" {
		body, err = bufio.NewReader(resp.Body).ReadBytes('\n')
	} else {
		body, err = io.ReadAll(resp.Body)
	}
	must(t, err)
	return reply{resp.StatusCode, resp.Header, string(body)}
}

func (r reply) expect(t *testing.T, request string, status int, pattern string) {
	t.Helper()
	if r.status != status || !regexp.MustCompile(pattern).MatchString(r.body) {
		t.Errorf("%.200s\n  got  %d %.600s\n  want %d %s", request, r.status, r.body, status, pattern)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheAPIAsACallerSeesIt(t *testing.T) {
	s := servertest.Start(t)
	const arena = `PUT /v1/claims/arena-1 {"node":"n1","service":"arena","labels":{},"targetAddress":"10.244.0.3","ports":[` +
		`{"name":"game","range":"game","protocol":"udp","targetPort":7654},{"name":"debug","range":"tools","aliases":["metrics"]},` +
		`{"name":"rtp","range":"game","protocol":"udp","count":50},{"name":"admin","hostPort":7150},{"name":"peer","policy":"none","targetPort":9000}]}`
	for _, step := range []struct {
		request string
		status  int
		pattern string
	}{
		{`GET /readyz`, 200, `ok`},
		{`GET /v1/claims`, 200, `^{"items":\[\],"next":""}`},
		{`GET /v1/ranges`, 200, `^{"items":\[\],"next":""}`},
		{`PUT /v1/ranges/game {"ports":"7000-7099","allow":["any"]}`, 201, `"name":"game","ports":"7000-7099","allow":\["any"\],"cooldown":"1m"`},
		{`PUT /v1/ranges/game {"ports":"7000-7099","allow":["any"]}`, 200, `"open":"claimed"`},
		{`PUT /v1/ranges/tools {"ports":"7099-7199"}`, 409, `"code":"range_overlap"`},
		{`PUT /v1/ranges/tools {"ports":"7199-7100"}`, 422, `"code":"invalid".*reversed.*"field":"ports"`},
		{`PUT /v1/ranges/tools {"ports":"7100-7199","alow":["any"]}`, 422, `alow is not a known field; the fields there are name, ports, protocol, allow`},
		{`PUT /v1/ranges/tools {"ports":"7100-7199","allow":[],"allow":["any"]}`, 422, `duplicate`},
		{`PUT /v1/ranges/tools {"ports":"7100-7199","cooldown":60}`, 422, `cooldown must be a duration`},
		{`PUT /v1/ranges/tools {"name":"other","ports":"7100-7199"}`, 422, `the body names`},
		{`PUT /v1/ranges/tools {"ports":"7100-7199"} trailing`, 422, `not valid JSON`},
		{"PUT /v1/ranges/tools \ufeff\u00a0{}", 422, `not valid JSON`},
		{`PUT /v1/ranges/tools`, 422, `no body`},
		{`PUT /v1/ranges/tools {"ports":"7100-7199"}`, 201, `"allow":\[\]`},
		{`GET /v1/ranges?limit=1`, 200, `"name":"game".*"next":"game"`},
		{`GET /v1/ranges?limit=1&after=game`, 200, `"name":"tools".*"next":""`},
		{`GET /v1/ranges/nope`, 404, `"code":"not_found"`},

		{arena, 422, `"code":"node_unknown"`},
		{`PUT /v1/nodes/n1 {"address":"edge"}`, 422, `address must be an IP address`},
		{`PUT /v1/nodes/n1 {"address":"10.0.0.5","publicAddress":"","labels":{},"forwardTo":[]}`, 201, `"address":"10.0.0.5"`},
		{arena, 201, `"uid":"\w+".*"hostPort":7050.*"hostPort":7100.*"hostPort":7000,"count":50.*"name":"admin","range":"tools".*"policy":"none","targetPort":9000`},
		{arena, 200, `"hostPort":7050`},
		{`PUT /v1/claims/arena-1 {"node":"n1","ports":[{"name":"x","range":"game"}]}`, 409, `"code":"claim_conflict"`},
		{`PUT /v1/claims/b {"node":"n1","ports":[{"name":"x"}]}`, 422, `"code":"range_unknown".*"field":"ports\[0\]"`},
		{`PUT /v1/claims/b {"node":"n1","ports":[{"hostPort":"7150"}]}`, 422, `ports\[0\].hostPort must be a whole number`},
		{`PUT /v1/claims/b {"node":"n1","ports":[{"hostPort":7150}]}`, 409, `"code":"port_taken".*arena-1`},
		{`PUT /v1/claims/b {"node":"n1","ports":[{"range":"tools","count":99}]}`, 409, `"code":"range_exhausted"`},
		{`PUT /v1/claims/b?uid=old {"node":"n1","ports":[{"range":"tools"}]}`, 409, `"code":"claim_conflict"`},
		{`PUT /v1/claims/b {"node":"n1","labels":{"k":"` + strings.Repeat("x", api.MaxRequestBytes) + `"}}`, 413, `"code":"too_large".*1 MiB`},
		{`PUT /v1/claims/` + strings.Repeat("x", 254) + ` {"node":"n1","ports":[{}]}`, 422, `the limit is 253`},
		{`PUT /v1/claims/%ff {"node":"n1","ports":[{}]}`, 422, `"code":"invalid"`},
		{`PUT /v1/claims/b {"node":"n1","ports":[{"range":"tools"}]}`, 201, `"name":"port0"`},
		{`GET /v1/claims?limit=1`, 200, `"next":"arena-1"`},
		{`GET /v1/claims?limit=1&after=arena-1&node=n1`, 200, `"name":"b".*"next":""`},
		{`GET /v1/claims?range=game&limit=1`, 200, `"name":"arena-1".*"next":""`},
		{`GET /v1/claims?search=ARENA&service=arena`, 200, `"name":"arena-1"`},
		{`GET /v1/claims?managedBy=nomad`, 200, `"items":\[\]`},
		{`GET /v1/claims?limit=0`, 422, `limit=0`},
		{`GET /v1/watch`, 200, `"type":"snapshot"`},
		{`GET /v1/nodes/n1/ports`, 200, `"ports":"7000-7049","protocol":"udp","claim":"arena-1"`},
		{`GET /metrics`, 200, `(?s)berth_commit_duration_seconds_count [1-9].*berth_range_ports_free{range="tools"} 97\n.*berth_range_ports_used{range="game"} 51\n.*berth_refusals_total{code="port_taken"} 1\n`},

		{`DELETE /v1/ranges/game`, 409, `"code":"range_in_use"`},
		{`DELETE /v1/claims/arena-1?uid=old`, 204, `^$`},
		{`DELETE /v1/claims/arena-1 {"uid":"old"}`, 204, `^$`},
		{`DELETE /v1/claims/arena-1?uuid=old`, 422, `no parameter .*uuid.*it has \[uid reason dryRun\]`},
		{`GET /v1/claims?node=n1&node=n2`, 422, `given twice`},
		{`GET /v1/claims/arena-1`, 200, `"ready":true`},
		{`DELETE /v1/claims/arena-1`, 204, `^$`},
		{`DELETE /v1/claims/arena-1`, 204, `^$`},
		{`GET /v1/claims/arena-1`, 404, `"code":"not_found"`},
		{`DELETE /v1/ranges/game`, 204, `^$`},
		{`POST /v1/claims/b {}`, 405, `takes GET, PUT, DELETE`},
		{`GET /v2/claims`, 404, `"code":"not_found"`},
	} {
		got := send(t, s, step.request)
		got.expect(t, step.request, step.status, step.pattern)
		if got.status >= 400 && got.header.Get("Content-Type") != "application/problem+json" {
			t.Errorf("%.80s: a refusal came as %s", step.request, got.header.Get("Content-Type"))
		}
	}
}

func TestWithoutATokenWebPagesAreRefused(t *testing.T) {
	s := servertest.Start(t)
	for _, tc := range []struct {
		header, value string
		status        int
	}{
		{"Host", "localhost:4780", 200}, {"Host", "[::1]:4780", 200}, {"Origin", s.URL, 200},
		{"Host", "example.com", 403}, {"Host", "localhost.example.com:4780", 403},
		{"Origin", "http://example.com", 403}, {"Origin", "http://127.0.0.1:1", 403}, {"Origin", "null", 403},
	} {
		send(t, s, "GET /v1/ranges", tc.header, tc.value).expect(t, fmt.Sprint(tc), tc.status, "")
	}
}
