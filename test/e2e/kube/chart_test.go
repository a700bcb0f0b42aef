//go:build e2e && linux

package kube_test

import (
	"crypto/tls"
	"crypto/x509"
	"os/exec"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
)

func offlineHelm(t *testing.T, values string, args ...string) (string, error) {
	cmd := exec.Command(lab.Peer(t, "helm"), append(args, chartDir(t), "-f", "-")...)
	cmd.Stdin, cmd.Env = strings.NewReader(values), []string{"HOME=" + t.TempDir()}
	out, err := cmd.CombinedOutput()
	return string(out), err
}

const existingSecrets = "tokens: {existingSecret: mine}\ntls: {existingSecret: mine}\n"

const externalEtcd = `
server:
  replicas: 3
  dns: true
  etcd: {endpoints: ["https://etcd:2379"], prefix: /berth/, caSecret: ca, clientSecret: client, userSecret: user}
`

const production = `
commonLabels: {team: games}
metrics: {enabled: true, serviceMonitor: {enabled: true, labels: {release: prometheus}}, prometheusRule: {enabled: true}}
server:
  persistence: {enabled: false}
  annotations: {on-the: server}
  topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]
kube:
  hostNetwork: true
  webhookPort: 9444
  podLabels: {of-the: adapter, app.kubernetes.io/component: other}
  affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 7, preference: {}}]}}
agent:
  required: false
  cniResults: ""
  tolerations: []
  podAnnotations: {on-the: agent}
`

func TestChartValuesReachTheirParts(t *testing.T) {
	for template, want := range map[string]struct{ has, lacks []string }{
		"server":  {[]string{"team: games", "on-the: server", "topologyKey: zone", "emptyDir"}, []string{"PersistentVolumeClaim", "of-the"}},
		"kube":    {[]string{"hostNetwork: true", "--webhook-listen=:9444", "containerPort: 9444", "of-the: adapter", "weight: 7", "metrics.token"}, []string{"podAntiAffinity", "component: other", "--require-agent"}},
		"agent":   {[]string{"on-the: agent", "key: berth.dev/unguarded", "--metrics-listen=:4782", "--cni-results=\n", "path: /run/berth-agent,", "type: spc_t", "maxUnavailable: 1,"}, []string{"/cni-results", "emptyDir"}},
		"metrics": {[]string{"kind: ServiceMonitor", "release: prometheus", "alert: BerthHasNoReadyServer", "name: berth-agent"}, nil},
	} {
		out, err := offlineHelm(t, existingSecrets+production, "template", "--show-only", "templates/"+template+".yaml")
		must(t, err)
		for _, text := range slices.Concat(want.has, want.lacks) {
			if has := strings.Contains(out, text); has != slices.Contains(want.has, text) {
				t.Errorf("%s.yaml has %q: %t", template, text, has)
			}
		}
	}
}

func TestChartPassesNamedSourcesOn(t *testing.T) {
	out, err := offlineHelm(t, existingSecrets+"sources: {office: [10.1.0.0/24]}\nranges: [{name: a, ports: 7000, allow: [office]}]", "template", "--show-only", "templates/config.yaml")
	must(t, err)
	_, text, _ := strings.Cut(out, "berth.yaml: |\n")
	text, _, _ = strings.Cut(text, "  settings.yaml:")
	file, err := config.Parse("berth.yaml", []byte(text))
	must(t, err)
	must(t, equal(file.Ranges[0].Audience(), "10.1.0.0/24"))
}

func TestChartTakesRangesThatShareNumbers(t *testing.T) {
	out, err := offlineHelm(t, existingSecrets+`
sources: {home: {dns: home.example.net}, vpn: {interface: wg0}}
ranges:
  - {name: game, ports: 27015, protocol: udp, allow: [any], deny: [home], exempt: [vpn]}
  - {name: console, ports: 27015, protocol: tcp, allow: [home, vpn]}
  - {name: site, ports: 443, network: 192.0.2.1/32}
  - {name: intranet, ports: 443, network: 192.0.2.2/32}
  - {name: rest, ports: other, managedBy: docker, permit: [any]}
`, "template")
	must(t, err)
	must(t, contains(out, "dns: home.example.net"))
}

func TestChartLints(t *testing.T) {
	for _, values := range []string{"", siteRanges, existingSecrets + externalEtcd, production} {
		if out, err := offlineHelm(t, values, "lint", "--strict"); err != nil {
			t.Errorf("%s\n%v: %s", values, err, out)
		}
	}
}

func TestChartSaysThatItsDefaultImageIsNotPublished(t *testing.T) {
	for values, told := range map[string]bool{"": true, "image: {repository: example.com/berth}": false} {
		out, err := offlineHelm(t, existingSecrets+values, "install", "--dry-run=client", "berth")
		must(t, err)
		must(t, equal(strings.Contains(out, "make push"), told))
	}
}

// Argo CD renders the chart again and again, and cannot look anything up.
func TestChartWithExistingSecretsRendersTheSameEachTime(t *testing.T) {
	first, err := offlineHelm(t, existingSecrets+siteRanges, "template")
	must(t, err)
	second, _ := offlineHelm(t, existingSecrets+siteRanges, "template")
	must(t, equal(first, second))
}

// Whoever applies the output of "helm template" would retire the agents at once.
func TestChartRendersTheUninstallOnlyIfAsked(t *testing.T) {
	for values, has := range map[string]bool{"": false, "uninstall: {inTemplate: true}": true} {
		out, err := offlineHelm(t, existingSecrets+values, "template")
		must(t, err)
		must(t, equal(strings.Contains(out, "berth-uninstall"), has))
	}
}

func TestChartRefusesWrongValues(t *testing.T) {
	for values, why := range map[string]string{
		"ranges: [{name: a, ports: 1-10}, {name: b, ports: [20, 10-12]}]":                                 `range "b" (10-12) overlaps range "a" (1-10)`,
		"ranges: [{name: a, ports: 1}, {name: a, ports: 2}]":                                              "defined twice",
		"ranges: [{name: a, ports: 9-1}]":                                                                 "9-1 is not a span",
		"ranges: [{name: a, ports: 1-70000}]":                                                             "1-70000 is not a span",
		"ranges: [{name: a, ports: 1, allow: [10.1.0.5/8]}]":                                              "has host bits set",
		"ranges: [{name: a, ports: 1, allow: [everyone]}]":                                                `source "everyone" is not an address`,
		"ranges: [{name: a, ports: 1, allow: [10.1.0.O]}]":                                                "/ranges/0/allow/0",
		"sources: {office: [10.1.0.5/8]}\nranges: [{name: a, ports: 1, allow: [office]}]":                 "has host bits set",
		"ranges: [{name: a, ports: 1, alow: [any]}]":                                                      "'alow' not allowed",
		"ranges: [{name: a}]":                                                                             "missing property 'ports'",
		"kube: {hostNetwork: true, webhookPort: 10250}":                                                   "is the kubelet's",
		"metrics: {serviceMonitor: {enabled: true}}":                                                      "need metrics.enabled",
		"tls: {existingSecret: mine, extraHosts: [a.example]}":                                            "put those hosts into your own",
		"server: {loadBalancer: {enabled: true}}":                                                         "needs sourceRanges",
		"server: {ingress: {enabled: true}}":                                                              "needs a host",
		"signIn: {issuer: https://id.example.com}":                                                        "missing properties",
		"signIn: {issuer: a, url: b, clientID: c, clientSecretFile: d, groups: [{name: e, role: admin}]}": "name it in signInSecret",
		"server: {replicas: 3, persistence: {enabled: false}}":                                            "need their volumes",
		"server: {replicas: 2}":                                                                           "set server.etcd.endpoints",
	} {
		out, err := offlineHelm(t, existingSecrets+values, "template")
		if err == nil || !strings.Contains(out, why) {
			t.Errorf("%s: %v, want %s in: %.500s", values, err, why, out)
		}
	}
}

func (s *site) testUpgrade(t *testing.T) {
	const kept = "kubectl -n berth get secret/berth-tokens secret/berth-tls secret/berth-kube mutatingwebhookconfiguration/berth-kube -o jsonpath={.items[*].data}{.items[*].webhooks[*].clientConfig}"
	before := s.run(t, "", kept)
	must(t, contains(before, "/bindings/"))
	s.run(t, externalEtcd, "helm -n berth upgrade berth "+chartDir(t)+" -f -")
	must(t, equal(s.run(t, "", kept), before))

	s.testExtraHosts(t)

	s.run(t, production, "helm -n berth upgrade berth "+chartDir(t)+" -f - --set metrics.serviceMonitor.enabled=false,metrics.prometheusRule.enabled=false")

	for _, forbidden := range []string{"get secret/berth-tokens -n berth", "create pods -A", "patch pods -A", "create mutatingwebhookconfigurations", "create customresourcedefinitions"} {
		answer, _ := s.try(t, "", "kubectl auth can-i --as system:serviceaccount:berth:berth-kube "+forbidden) // "no" fails
		must(t, equal(answer, "no\n"))
	}
	const enforcer = `kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations -o jsonpath={.items[*].metadata.annotations.admissions\.enforcer/disabled}`
	must(t, equal(s.run(t, "", enforcer), "true true"))
	s.run(t, "", "helm -n berth uninstall berth --no-hooks") // no kubelet would run them
	must(t, equal(s.run(t, "", "kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations -o name"), ""))
	s.adapter.Stop()
}

func (s *site) testExtraHosts(t *testing.T) {
	read := func(key string) []byte {
		secret, err := s.core.Secrets("berth").Get(t.Context(), "berth-tls", metav1.GetOptions{})
		must(t, err)
		return secret.Data[key]
	}
	roots, err := pki.ParsePool("ca.crt", read("ca.crt"))
	must(t, err)
	upgrade := func(hosts string) *x509.Certificate {
		s.run(t, "tls: {extraHosts: ["+hosts+"]}", "helm -n berth upgrade berth "+chartDir(t)+" -f -")
		pair, err := tls.X509KeyPair(read("tls.crt"), read("tls.key"))
		must(t, err)
		return pair.Leaf
	}
	const hosts = `berth.example.com, 203.0.113.50, "2001:db8::50"`
	cert := upgrade(hosts)
	for _, host := range []string{"berth.berth.svc", "berth.example.com", "203.0.113.50", "2001:db8::50"} {
		_, err := cert.Verify(x509.VerifyOptions{Roots: roots, DNSName: host})
		must(t, err)
	}
	must(t, equal(upgrade(hosts).Equal(cert), true))
	refused(t, upgrade("").VerifyHostname("berth.example.com"), "not berth.example.com")
}
