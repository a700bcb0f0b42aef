{{/* Refuses what values.schema.json cannot see, before anything is installed. */}}
{{- define "berth.checkRanges" -}}
{{- $spans := list }}
{{- $names := dict }}
{{- range $range := .Values.ranges }}
  {{- if hasKey $names $range.name }}
    {{- fail (printf "range %q is defined twice; give one range several spans instead" $range.name) }}
  {{- end }}
  {{- $_ := set $names $range.name true }}
  {{- range $text := without (join "," $range.ports | nospace | splitList ",") "other" }}
    {{- $first := splitList "-" $text | first | atoi }}
    {{- $last := splitList "-" $text | last | atoi }}
    {{- if or (lt $first 1) (gt $last 65535) (gt $first $last) }}
      {{- fail (printf "range %q: %s is not a span; write FIRST-LAST, ascending, from 1 to 65535" $range.name $text) }}
    {{- end }}
    {{- range $other := $spans }}
      {{- /* The server checks that two networks which differ are disjoint. */}}
      {{- $byProtocol := and $range.protocol $other.protocol (ne (toString $range.protocol) (toString $other.protocol)) }}
      {{- $byNetwork := and $range.network $other.network (ne (toString $range.network) (toString $other.network)) }}
      {{- if and (le $first $other.last) (le $other.first $last) (not $byProtocol) (not $byNetwork) }}
        {{- fail (printf "range %q (%s) overlaps range %q (%s); both ends of a span are included, so move one of them, or give each a protocol or a network of its own" $range.name $text $other.name $other.text) }}
      {{- end }}
    {{- end }}
    {{- $spans = append $spans (dict "name" $range.name "text" $text "first" $first "last" $last "protocol" $range.protocol "network" $range.network) }}
  {{- end }}
  {{- range $item := concat ($range.allow | default list) ($range.deny | default list) ($range.exempt | default list) ($range.permit | default list) }}
    {{- $named := $.Values.sources | default dict }}
    {{- if and (regexMatch "^[A-Za-z][A-Za-z0-9_-]*$" $item) (ne $item "any") (not (hasKey $named $item)) }}
      {{- fail (printf "range %q: source %q is not an address, a CIDR, or a name under sources, which has %v" $range.name $item (keys $named | sortAlpha)) }}
    {{- end }}
    {{- $value := get $named $item | default (list $item) }}
    {{- range $source := kindIs "map" $value | ternary (list) $value }}
      {{- if regexMatch "^[0-9.]+(/[0-9]+)?$" $source }}
        {{- include "berth.checkIPv4" (list $range.name $source) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list RANGE SOURCE). */}}
{{- define "berth.checkIPv4" -}}
{{- $parts := splitList "/" (printf "%s/32" (last .)) }}
{{- $address := 0 }}
{{- range $octet := splitList "." (first $parts) }}
  {{- if gt (atoi $octet) 255 }}
    {{- fail (printf "range %q: source %s is not an address" (first $) (last $)) }}
  {{- end }}
  {{- $address = add (mul $address 256) (atoi $octet) }}
{{- end }}
{{- $size := 1 }}
{{- range until (sub 32 (atoi (index $parts 1)) | int) }}
  {{- $size = mul $size 2 }}
{{- end }}
{{- if mod $address $size }}
  {{- fail (printf "range %q: %s has host bits set; write the network's first address, or the one address without a length" (first .) (last .)) }}
{{- end }}
{{- end }}
