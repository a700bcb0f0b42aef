package manifest

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

const meshedJob = `job "shop" {
  namespace = "prod"
  group "cart" {
    network {
      port "http" { host_network = "game" }
    }
    service {
      name = "cart"
      port = "http"
      tags = ["a"]
      check {
        type     = "http"
        path     = "/up"
        interval = "5s"
      }
      connect {
        sidecar_service {
          port = "21111"
          proxy {
            local_service_port = 9001
            upstreams {
              destination_name = "db"
              local_bind_port  = 5000
            }
          }
        }
      }
    }
  }
  group "db" {
    service { port = 5432 }
  }
}`

const meshedJSON = `{"Job": {"ID": "shop", "Namespace": "prod", "TaskGroups": [{"Name": "cart",
  "Networks": [{"DynamicPorts": [{"Label": "http", "HostNetwork": "game"}]}],
  "Services": [{"Name": "cart", "PortLabel": "http", "Tags": ["a"], "Checks": [{"Type": "http", "Path": "/up", "Interval": 5000000000}],
    "Connect": {"SidecarService": {"Port": "21111", "Proxy": {"LocalServicePort": 9001, "Upstreams": [{"DestinationName": "db", "LocalBindPort": 5000}]}}}}]},
  {"Name": "db", "Services": [{"PortLabel": "5432"}]}]}}`

func TestAJobGivesWhatAClaimNeeds(t *testing.T) {
	for _, text := range []string{meshedJob, meshedJSON} {
		set, err := Read("f", []byte(text), Options{})
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range []string{"", "basket"} {
			if _, err := set.Pick(name); err == nil || !strings.Contains(err.Error(), "shop/cart, shop/db") {
				t.Errorf("Pick(%q): %v", name, err)
			}
		}
		w, err := set.Pick("cart")
		if err != nil {
			t.Fatal(err)
		}
		ports, err := w.ClaimPorts([]api.Range{{Name: "game"}})
		w.Services[0].Source = yamldoc.Source{}
		got := []any{err, w.Service, ports, w.Services, set.Workloads[1].Services[0].Number}
		want := []any{nil, "cart.prod",
			[]api.Port{
				{Name: "http", Range: "game", Protocol: api.TCPUDP, Policy: api.PolicyDynamic},
				{Name: "connect-proxy-cart", Protocol: api.TCP, Policy: api.PolicyFixed, HostPort: 21111, Sidecar: true},
			},
			[]Service{{
				Name: "cart", Port: "http", Tags: []string{"a"},
				Checks:  []Check{{Type: "http", Port: "http", Path: "/up", Interval: 5 * time.Second}},
				Sidecar: &model.Sidecar{LocalPort: 9001, Upstreams: []api.Upstream{{Service: "db", LocalPort: 5000}}},
			}},
			api.TargetPort(5432)}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got  %+v\nwant %+v", got, want)
		}
	}
}

// static returns a job whose one port is expr, on line 4.
func static(expr string) string {
	return "job \"j\" {\ngroup \"g\" {\nnetwork {\nport \"p\" { static = " + expr + " }\n}\n}\n}\n"
}

func TestVariablesTakeNomadsOrder(t *testing.T) {
	dir := t.TempDir()
	hcl, json := filepath.Join(dir, "a.hcl"), filepath.Join(dir, "b.json")
	for path, text := range map[string]string{hcl: "\uFEFFports = [3]\r\n", json: `{"ports": [4]}`} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	job := static("var.ports[0]") + "variable \"ports\" {\ntype = list(number)\ndefault = [1]\n}"
	environ := []string{"NOMAD_VAR_ports=[2]"}
	for i, opts := range []Options{
		{},
		{Environ: environ},
		{Environ: environ, VarFiles: []string{hcl}},
		{VarFiles: []string{hcl, json}},
		{VarFiles: []string{hcl}, Vars: map[string]string{"ports": `["5"]`}},
	} {
		set, err := Read("f", []byte(job), opts)
		if err != nil || set.Workloads[0].Ports[0].HostPort != api.HostPort(i+1) {
			t.Errorf("%+v: got %+v, %v; want port %d", opts, set, err, i+1)
		}
	}
	if _, err := Read("f", []byte(job), Options{Vars: map[string]string{"prots": "1"}}); err == nil {
		t.Error("a misspelled variable was ignored")
	}
}

func TestRefusals(t *testing.T) {
	doubling := func(first, step string) string {
		text := "locals {\nl0 = " + first + "\n"
		for i := range 60 {
			text += fmt.Sprintf("l%d = %s\n", i+1, strings.ReplaceAll(step, "@", fmt.Sprint("local.l", i)))
		}
		return static("length(local.l60)") + text + "}"
	}
	dynamic := func(kind, content string) string {
		return fmt.Sprintf("dynamic %q {\nfor_each = range(1000)\nlabels = [\"x\"]\ncontent {\n%s\n}\n}", kind, content)
	}
	const million = "a million nodes"
	for name, c := range map[string]struct{ text, want string }{
		"an unset variable":     {static("var.p") + `variable "p" {}`, `f:8: variable "p" decides a port but has no value; give --var p=VALUE`},
		"an undeclared one":     {static("var.p"), "f:4: var.p is not defined"},
		"a cycle":               {static("local.a") + "locals {\na = local.b\nb = local.a\n}", "in terms of itself"},
		"a file":                {static(`file("port")`), "f:4: Berth has no function \"file\""},
		"a run-time value":      {static(`"${NOMAD_META_p}"`), `f:4: static is "${NOMAD_META_p}"`},
		"a number too large":    {static("65536"), "f:4: static is \"65536\""},
		"a misspelled argument": {strings.Replace(static("1"), "static", "statc", 1), `f:4: unknown argument "statc"; did you mean "static"?`},
		"bad HCL":               {"job \"j\" {\n  group {{", "f:2: "},
		"Latin-1 in HCL":        {"# \xe9\n" + static("1") + "locals {\na = <<END\none\ncaf\xe9\nEND\n}", "f:12: this value is not UTF-8"},
		"plain text":            {"hello there", "not a manifest"},
		"HCL in JSON":           {`{"job": {"j": {"group": {}}}}`, "nomad job run -output"},
		"brackets":              {static(strings.Repeat("(", 100_000)), "limit of 200"},
		"operators":             {static(strings.Repeat("!", 100_000) + "true"), "limit of 200"},
		"tokens":                {static("[" + strings.Repeat("1,", 2_000_000) + "]"), million},
		"dynamic blocks":        {"job \"j\" {\n" + dynamic("group", dynamic("network", dynamic("port", ""))) + "\n}", million},
		"loops":                 {static("length([for a in range(999) : [for b in range(999) : [for c in range(999) : c]]])"), million},
		"doubling text":         {doubling(`"xx"`, `"${@}${@}"`), million},
		"doubling lists":        {doubling(`[1]`, `[@, @]`), million},
		"a product":             {static("length(setproduct(range(999), range(999), range(999)))"), million},
		"padding":               {static(`format("%999999999d", 1)`), million},
		"an exponent":           {static(`1e99999999`), "f:4: number 1e99999999 is past the limit"},
		"Nomad's ports":         {"job \"j\" {\ngroup \"g\" {\nnetwork {\n" + strings.Replace(dynamic("port", ""), `"x"`, `"p${port.key}"`, 1) + "\n}\n}\n}", "limit of 256"},
		"a Pod's ports":         {"{kind: Pod, spec: {containers: [{ports: [" + strings.Repeat("{containerPort: 1},", 257) + "]}]}}", "limit of 256"},
		"an app's ports":        {`{"id": "a", "ports": [` + strings.Repeat("0,", 256) + "0]}", "limit of 256"},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := Read("f", []byte(c.text), Options{}); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %s", err, c.want)
			}
		})
	}
}

// fuzz checks that a reader does not panic, that its errors name the file, and
// that line endings make no difference.
func fuzz(f *testing.F, seeds ...string) {
	for _, seed := range seeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		set, err := Read("f", []byte(text), Options{})
		if err != nil {
			if !strings.HasPrefix(err.Error(), "f:") {
				t.Errorf("the error has no place: %v", err)
			}
			return
		}
		if strings.ContainsAny(text, "\r\x00") || strings.HasPrefix(text, "\xff\xfe") || strings.HasPrefix(text, "\xfe\xff") {
			return
		}
		if again, err := Read("f", []byte(strings.ReplaceAll(text, "\n", "\r\n")), Options{}); err != nil || !reflect.DeepEqual(set, again) {
			t.Errorf("with CRLF: %+v, %v; without: %+v", again, err, set)
		}
	})
}

func FuzzKubernetes(f *testing.F) {
	fuzz(f, `kind: Deployment
metadata: {name: d}
spec:
  template:
    metadata: {labels: &l {app: a}, annotations: {ports.berth.dev/b: "range=x,alias=c"}}
    spec: {containers: [{ports: [&p {name: a, containerPort: 1}, {<<: *p, name: b, hostPort: 2}]}]}
---
{kind: List, items: [{kind: Service, spec: {selector: {app: a}, ports: [{targetPort: c}]}}, {kind: Rollout, spec: {workloadRef: {name: d}}}]}`)
}

func FuzzAgones(f *testing.F) {
	fuzz(f, "kind: Fleet\nspec: {template: {spec: {ports: [{portPolicy: Static, hostPort: 1, protocol: TCPUDP}, {range: x, containerPort: 2}]}}}")
}

func FuzzNomadHCL(f *testing.F) {
	fuzz(f, meshedJob, static(`try(local.a[0].b, length(format("%3s", join(",", var.x[*]))))`)+"locals { a = [for k, v in {x = 1} : {b = v}] }\nvariable \"x\" { default = [\"a\"] }",
		"job \"j\" {\ndynamic \"group\" {\nfor_each = convert([\"a\"], set(string))\nlabels = [group.key]\ncontent {\nmeta = {berth_port_a = \"%{if true}range=x%{endif}\"}\n}\n}\n}")
}

func FuzzCompose(f *testing.F) {
	fuzz(f, "services:\n  a: {image: x, expose: [1], ports: ['${P:-2-3}:4-5/udp', {target: 6, host_ip: '::1'}]}\n  b: {extends: a, network_mode: host, scale: 2}")
}

func FuzzNomadJSON(f *testing.F) { fuzz(f, meshedJSON) }

func FuzzMarathon(f *testing.F) {
	fuzz(f, `{"id": "/g", "apps": [{"id": "a", "ipAddress": {"discovery": {"ports": [{"number": 1}]}}, "ports": [0],
"container": {"docker": {"network": "USER", "portMappings": [{"containerPort": 1, "hostPort": 0}]}}}],
"pods": [{"id": "p", "networks": [{"mode": "host"}], "containers": [{"endpoints": [{"hostPort": 0, "protocol": ["udp"]}]}]}]}`)
}
